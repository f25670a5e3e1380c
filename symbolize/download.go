package symbolize

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/symbolize/internal/debuginfod"
)

var errDownload = errors.New("debuginfod")

func newDebuginfodClient(urls []string, dir string) *debuginfod.Client {
	if len(urls) == 0 {
		return nil
	}
	if dir == "" {
		cache, err := os.UserCacheDir()
		if err != nil {
			cache = "/var/cache" // a service has no $HOME
		}
		dir = filepath.Join(cache, "allocprof")
	}
	return debuginfod.NewClient(urls, filepath.Join(dir, "debuginfod"))
}

// download is a module's one request to the debuginfod servers.
type download struct {
	cancel context.CancelFunc
	done   chan struct{} // nil unless the request is under way
	// The module does not look again before retryAt, unless its version is no longer settled.
	settled uint64
	retryAt time.Time
	// received are the build IDs that arrived, and that asking again would not improve on.
	received map[string]bool
}

func (d *download) stop() {
	if d.done != nil {
		d.cancel()
		d.done = nil
	}
}

// wanted returns the build ID of the next file that would give more names, and how to use it.
func (m *module) wanted() (buildID string, adopt func(*objfile.File)) {
	if len(m.dwarfs) == 0 && len(m.copies) > 0 {
		return m.copies[0].BuildID, m.adoptDownload
	}
	for _, dwarf := range m.dwarfs {
		if _, buildID, missing := dwarf.MissingSupplement(); missing {
			return buildID, m.adoptSupplement
		}
	}
	return "", nil
}

// adoptDownload checks the file as one that was found here: the server knows only its build ID.
func (m *module) adoptDownload(file *objfile.File) {
	if !file.Describes(m.copies[0], &m.checksumBudget) {
		m.report(unusedDebugFile, fmt.Errorf("the debug file from debuginfod has the build ID of %s, but other code: %w", m.path, errNoDebugFile))
		file.Close()
		return
	}
	m.adoptDebugFile(file)
}

// startDownload takes what is wanted from the cache on disk, or else asks for it in the background.
func (m *module) startDownload() {
	client, d := m.owner.debuginfod, &m.download
	if client == nil || d.done != nil || d.settled == m.current && time.Now().Before(d.retryAt) {
		return
	}
	d.settled, d.retryAt = m.current, time.Now().Add(debuginfod.MissLifetime)
	buildID, adopt := m.wanted()
	if buildID == "" || d.received[buildID] {
		return
	}
	receive := func(file *objfile.File) {
		if d.received == nil {
			d.received = map[string]bool{}
		}
		d.received[buildID] = true
		m.recovered(errDownload)
		adopt(file)
		m.findSupplements(objfile.DebugRoots(nil))
		m.startDownload()
	}
	if file := client.Cached(buildID); file != nil {
		receive(file)
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	d.cancel, d.done = cancel, done
	m.owner.background.Go(func() {
		defer close(done)
		defer cancel()
		file, err := client.Fetch(ctx, buildID)
		m.locked(func() {
			d.done = nil
			if err == nil {
				arrived := file
				file = nil
				receive(arrived)
			} else if !errors.Is(err, debuginfod.ErrNotFound) {
				m.report(failedDownload, fmt.Errorf("%w: %w", errDownload, err))
			}
		})
		if file != nil { // the module was closed meanwhile
			file.Close()
		}
	})
}

// awaitDownloads follows the chain from a debug file to its dwz file.
func (m *module) awaitDownloads(ctx context.Context) {
	for ctx.Err() == nil {
		var done chan struct{}
		m.locked(func() { done = m.download.done })
		if done == nil {
			return
		}
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
}
