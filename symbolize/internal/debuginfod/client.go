// Package debuginfod downloads debug files by build ID, and keeps them in a bounded folder.
package debuginfod

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// MissLifetime is how long the servers are not asked again for a file that none of them had.
const MissLifetime = 10 * time.Minute

const (
	parallelDownloads = 4
	downloadTimeout   = 15 * time.Minute
)

// ErrNotFound is returned when every server answered that it does not have the file.
var ErrNotFound = errors.New("not on any debuginfod server")

// fileClient is apart from the other, so that no server can redirect us to a local file.
var fileClient = &http.Client{Transport: http.NewFileTransport(http.Dir("/"))}

var buildIDPattern = regexp.MustCompile(`^[0-9a-f]{4,128}$`)

// Client asks servers for debug files. It is safe for concurrent use, and several processes may
// share its folder.
type Client struct {
	urls  []string
	dir   string
	slots chan struct{}

	maxFileBytes, maxCacheBytes int64
	// stallTimeout is how long a server may send nothing.
	stallTimeout time.Duration
}

// NewClient returns a client that asks urls in order, and keeps its files in dir.
func NewClient(urls []string, dir string) *Client {
	return &Client{
		urls: urls, dir: dir, slots: make(chan struct{}, parallelDownloads),
		maxFileBytes: 2 << 30, maxCacheBytes: 4 << 30, stallTimeout: 60 * time.Second,
	}
}

// Cached returns the debug file with a build ID if it was downloaded before, or else nil.
func (c *Client) Cached(buildID string) *objfile.File {
	if !buildIDPattern.MatchString(buildID) {
		return nil
	}
	file, err := openVerified(c.filePath(buildID), buildID)
	if err != nil {
		return nil
	}
	os.Chtimes(file.Path, time.Time{}, time.Now()) // trim goes by this; at worst it drops the file early
	return file
}

// Fetch returns the debug file with a build ID, from the cache or from the first server that has it.
func (c *Client) Fetch(ctx context.Context, buildID string) (*objfile.File, error) {
	if !buildIDPattern.MatchString(buildID) {
		return nil, ErrNotFound
	}
	select {
	case c.slots <- struct{}{}:
		defer func() { <-c.slots }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if file := c.Cached(buildID); file != nil {
		return file, nil
	}
	if info, err := os.Stat(c.missPath(buildID)); err == nil && time.Since(info.ModTime()) < MissLifetime {
		return nil, ErrNotFound
	}
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return nil, fmt.Errorf("create the debuginfod cache: %w", err)
	}
	defer c.trim()
	var fault error
	for _, url := range c.urls {
		file, err := c.download(ctx, url, buildID)
		if err == nil {
			return file, nil
		}
		if !errors.Is(err, ErrNotFound) {
			fault = fmt.Errorf("download debug file %s: %w: check the debuginfod URLs", buildID, err)
		}
	}
	if fault != nil {
		return nil, fault
	}
	c.rememberMiss(buildID)
	return nil, ErrNotFound
}

func (c *Client) download(ctx context.Context, server, buildID string) (*objfile.File, error) {
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
	defer cancel()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	watchdog := time.AfterFunc(c.stallTimeout, func() { abort(fmt.Errorf("nothing received for %v", c.stallTimeout)) })
	defer watchdog.Stop()

	url := strings.TrimRight(server, "/") + "/buildid/" + buildID + "/debuginfo"
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("User-Agent", "allocprof")
	client := http.DefaultClient
	if request.URL.Scheme == "file" {
		client = fileClient
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return c.save(progressReader{response.Body, func() { watchdog.Reset(c.stallTimeout) }}, response.ContentLength, buildID)
	case http.StatusNotFound:
		return nil, ErrNotFound
	}
	return nil, fmt.Errorf("%s answered with status %d", cmp.Or(request.URL.Host, request.URL.Path), response.StatusCode)
}

type progressReader struct {
	io.Reader
	progress func()
}

func (r progressReader) Read(p []byte) (int, error) {
	r.progress()
	return r.Reader.Read(p)
}

func openVerified(path, buildID string) (*objfile.File, error) {
	file, err := objfile.Open(path)
	if err != nil {
		return nil, err
	}
	if file.BuildID != buildID || file.Damage != nil {
		file.Close()
		return nil, errors.New("the file is damaged or has another build ID")
	}
	return file, nil
}

func (c *Client) filePath(buildID string) string { return filepath.Join(c.dir, buildID+fileSuffix) }

// missPath depends on the servers, so that a server that was just added is asked at once.
func (c *Client) missPath(buildID string) string {
	servers := sha256.Sum256([]byte(strings.Join(c.urls, " ")))
	return filepath.Join(c.dir, fmt.Sprintf("%s-%x%s", buildID, servers[:4], missSuffix))
}
