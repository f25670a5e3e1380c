package symbolize

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/symbolize/internal/spans"
	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

const (
	perfMapInterval  = 250 * time.Millisecond
	maxPerfMapBytes  = 256 << 20
	maxPerfLineBytes = 4096
	// Every refresh adds a run to search; after this many, the map is indexed afresh.
	maxPerfMapRuns = 128
	// The last bytes that were indexed tell a map that grew from one that was written again.
	perfMapTailBytes = 256
)

// perfMap indexes the lines "START SIZE NAME" of a JIT compiler. It holds the file open and reads
// names from it, so they cost no memory and outlive the file's name.
type perfMap struct {
	owner   *Symbolizer
	key     string
	trouble atomic.Pointer[Problem]

	mu      sync.Mutex
	open    func() (*os.File, error) // nil once closed
	current uint64
	checked time.Time
	file    *os.File
	seen    fs.FileInfo
	indexed int64
	tail    []byte
	runs    int
	arena   *spill.Arena
	builder *spans.Builder
	lines   spans.Table // to each line's offset in the file
}

func newPerfMap(owner *Symbolizer, key string, open func() (*os.File, error)) *perfMap {
	p := &perfMap{owner: owner, key: key, open: open, arena: owner.store.NewArena()}
	p.reset()
	if open == nil {
		p.report(errors.New("it was added without a function to open it"))
	}
	return p
}

func (p *perfMap) reset() {
	p.arena.Release()
	p.builder, p.lines = spans.NewBuilder(p.arena), spans.Table{}
	p.indexed, p.tail, p.runs = 0, nil, 0
	p.current = p.owner.versions.Add(1)
}

func (p *perfMap) version() uint64 { return p.refresh(perfMapInterval) }

// refresh reads what is new, unless it did so within maxAge, and returns the version.
func (p *perfMap) refresh(maxAge time.Duration) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open == nil || time.Since(p.checked) < maxAge {
		return p.current
	}
	// Where the name is gone, the file that is held may still have grown.
	file, err := p.open()
	if err == nil {
		if p.file == nil {
			p.trouble.Store(nil) // the process may have replaced a stale map with its own
		}
		p.file.Close()
		p.file = file
	}
	if errors.Is(err, proc.ErrUntrusted) || p.file == nil && hidesFile(err) {
		p.report(err)
	}
	if p.file != nil {
		p.report(p.follow())
	}
	p.checked = time.Now()
	return p.current
}

func (p *perfMap) report(err error) {
	if err == nil {
		return
	}
	path := p.key
	if p.file != nil {
		path = p.file.Name()
	}
	p.trouble.Store(newProblem(p.key, path, badPerfMap, fmt.Errorf("read perf map %s: %w", p.key, err)))
}

func (p *perfMap) follow() error {
	info, err := p.file.Stat()
	if err != nil {
		return err
	}
	same := os.SameFile(info, p.seen) && bytes.Equal(p.tail, p.readTail())
	if same && info.Size() == p.seen.Size() {
		return nil
	}
	if !same || p.runs == maxPerfMapRuns {
		p.reset()
	}
	p.seen = info
	readErr := p.indexUpTo(min(info.Size(), maxPerfMapBytes))
	p.tail = p.readTail()
	p.runs++
	p.current = p.owner.versions.Add(1)
	if p.lines, err = p.builder.Table(); err == nil && info.Size() > maxPerfMapBytes {
		// The unread lines may have replaced any of the others.
		p.lines = spans.Table{}
		err = fmt.Errorf("%d bytes is over the limit of %d", info.Size(), maxPerfMapBytes)
	}
	return errors.Join(readErr, err)
}

// indexUpTo leaves a last line without its newline for later: the writer is in the middle of it.
func (p *perfMap) indexUpTo(end int64) error {
	reader := bufio.NewReaderSize(io.NewSectionReader(p.file, p.indexed, end-p.indexed), maxPerfLineBytes)
	for {
		line, err := reader.ReadSlice('\n')
		start, size, _ := parsePerfLine(line)
		length := len(line)
		for errors.Is(err, bufio.ErrBufferFull) {
			line, err = reader.ReadSlice('\n')
			length += len(line)
		}
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		p.builder.Add(start, start+size, uint64(p.indexed))
		p.indexed += int64(length)
	}
}

func (p *perfMap) readTail() []byte {
	size := min(p.indexed, perfMapTailBytes)
	return p.read(p.indexed-size, size)
}

func (p *perfMap) read(offset, size int64) []byte {
	data := make([]byte, size)
	n, _ := p.file.ReadAt(data, offset)
	return data[:n]
}

// parsePerfLine gives a size of 0 for a malformed line.
func parsePerfLine(line []byte) (start, size uint64, name []byte) {
	var numbers [2]uint64
	for i := range numbers {
		field, rest, ok := bytes.Cut(bytes.TrimLeft(line, " "), []byte(" "))
		if !ok {
			return 0, 0, nil
		}
		number, err := strconv.ParseUint(strings.TrimPrefix(string(field), "0x"), 16, 64)
		if err != nil {
			return 0, 0, nil
		}
		numbers[i], line = number, rest
	}
	name, _, _ = bytes.Cut(line, []byte("\n"))
	return numbers[0], numbers[1], bytes.TrimSpace(name)
}

func (p *perfMap) resolve(addr uint64) []Line {
	p.mu.Lock()
	defer p.mu.Unlock()
	latest := int64(-1)
	for span := range p.lines.Covering(addr) {
		latest = max(latest, int64(span.Value))
	}
	if latest < 0 {
		return nil
	}
	// The file may have been written again since it was indexed.
	start, size, name := parsePerfLine(p.read(latest, maxPerfLineBytes))
	if addr-start >= size || len(name) == 0 {
		return nil
	}
	line := Line{Function: bounded(string(name)), SystemName: string(name)}
	if isMangled(line.SystemName) {
		line.Function = readable(line.SystemName)
	}
	return []Line{line}
}

func (p *perfMap) problem() *Problem { return p.trouble.Load() }

func (p *perfMap) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reset()
	p.file.Close()
	p.open = nil
}
