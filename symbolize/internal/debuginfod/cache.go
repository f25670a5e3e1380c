package debuginfod

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

const (
	fileSuffix    = ".debug"
	missSuffix    = ".miss"
	partialSuffix = ".partial"
)

// save puts a download into the cache, once it is whole and has the right build ID.
func (c *Client) save(body io.Reader, announcedBytes int64, buildID string) (*objfile.File, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(c.dir, &disk); err != nil {
		return nil, err
	}
	// The target may need this disk too, even while every download runs at once.
	limit := min(c.maxFileBytes, int64(disk.Bavail)*disk.Bsize/(parallelDownloads+1))
	tooLarge := fmt.Errorf("the file is over the limit of %d bytes", limit)
	if announcedBytes > limit {
		return nil, tooLarge
	}
	partial, err := os.CreateTemp(c.dir, "*"+partialSuffix)
	if err != nil {
		return nil, err
	}
	defer os.Remove(partial.Name())
	defer partial.Close()
	if size, err := io.Copy(partial, io.LimitReader(body, limit+1)); err != nil {
		return nil, err
	} else if size > limit {
		return nil, tooLarge
	}
	file, err := openVerified(partial.Name(), buildID)
	if err != nil {
		return nil, err
	}
	file.Path = c.filePath(buildID)
	if err := os.Rename(partial.Name(), file.Path); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// rememberMiss can fail, and the servers are then asked again sooner.
func (c *Client) rememberMiss(buildID string) {
	os.Remove(c.missPath(buildID))
	if marker, err := os.OpenFile(c.missPath(buildID), os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		marker.Close()
	}
}

// trim removes old misses, abandoned downloads, and the least recently used files over the limit.
// It reports no error: a folder that it cannot change takes no download either, which is reported.
func (c *Client) trim() {
	entries, _ := os.ReadDir(c.dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			continue
		}
		switch age, suffix := time.Since(info.ModTime()), filepath.Ext(info.Name()); {
		case suffix == fileSuffix:
			files = append(files, info)
		case suffix == missSuffix && age > MissLifetime, suffix == partialSuffix && age > downloadTimeout:
			os.Remove(filepath.Join(c.dir, info.Name()))
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var total int64
	for _, info := range files {
		if total += info.Size(); total > c.maxCacheBytes {
			os.Remove(filepath.Join(c.dir, info.Name()))
		}
	}
}
