package symbolize

import (
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/pclntab"
	"github.com/allocprof/allocprof/symbolize/internal/debuginfo"
	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

// maxCopies bounds the different files that are read for one key, and the offers that wait.
const maxCopies = 8

// module is all that is known about one key: the copies that targets mapped, and their debug files.
type module struct {
	owner     *Symbolizer
	key, path string
	trouble   atomic.Pointer[Problem]

	// Offers have their own lock, so that Add never waits for a file to be read.
	offersMu sync.Mutex
	offers   []File

	mu      sync.Mutex
	closed  bool
	current uint64
	arena   *spill.Arena
	// copies are the mapped files. Only they turn offsets into addresses: a debug file's segments are empty.
	copies    []*objfile.File
	opened    []*objfile.File
	symbols   []*symbolIndex
	hasSymtab bool
	dwarfs    []*debuginfo.Data
	goTable   *pclntab.Table
	// places are the latest offers, for the paths and roots in which split DWARF may be.
	places   []File
	download download
	// checksumBudget is the bytes that may still be read to check debug links.
	checksumBudget int64
}

func newModule(owner *Symbolizer, file File) *module {
	m := &module{owner: owner, key: file.Key, path: file.Path, arena: owner.store.NewArena(), checksumBudget: maxChecksumBytes}
	m.changed()
	return m
}

// offer queues a file. When the queue is full, files of a size that is not in it go first.
func (m *module) offer(file File) {
	m.offersMu.Lock()
	defer m.offersMu.Unlock()
	if len(m.offers) == maxCopies {
		for i, old := range m.offers {
			sameSize := func(f File) bool { return f.Size == old.Size }
			if sameSize(file) || slices.ContainsFunc(m.offers[i+1:], sameSize) || i == maxCopies-1 {
				m.offers = slices.Delete(m.offers, i, i+1)
				break
			}
		}
	}
	m.offers = append(m.offers, file)
}

func (m *module) takeOffers() (offers []File) {
	m.offersMu.Lock()
	defer m.offersMu.Unlock()
	offers, m.offers = m.offers, nil
	return offers
}

// locked runs work unless the module is closed. Libraries that parse files may panic on bad ones.
func (m *module) locked(work func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer func() {
		if cause := recover(); cause != nil {
			m.report(unreadable, fmt.Errorf("read %s: malformed file: %v", m.path, cause))
		}
	}()
	if !m.closed {
		work()
	}
}

// report keeps the most severe problem. Of equals it keeps the first, which is usually the cause.
func (m *module) report(kind problemKind, err error) {
	if known := m.trouble.Load(); err != nil && (known == nil || known.kind() < kind) {
		m.trouble.Store(newProblem(m.key, m.path, kind, err))
	}
}

// checkReadable gives the cause of a missing name, which the readers of symbols do not.
func (m *module) checkReadable(contents io.ReaderAt, path string) bool {
	_, err := contents.ReadAt(make([]byte, 1), 0)
	if errors.Is(err, objfile.ErrOverwritten) {
		m.report(overwritten, fmt.Errorf("read %s: %w: replace a library by renaming a new file over it", path, err))
	} else if err != nil {
		m.report(unreadable, fmt.Errorf("read %s: %w", path, err))
	}
	return err == nil
}

func (m *module) problem() *Problem { return m.trouble.Load() }

func (m *module) version() (version uint64) {
	m.locked(func() {
		defer func() { version = m.current }()
		if offers := m.takeOffers(); len(offers) > 0 {
			m.load(offers)
		}
		m.startDownload()
	})
	return version
}

// changed makes the cached results stale.
func (m *module) changed() { m.current = m.owner.versions.Add(1) }

func (m *module) load(offers []File) {
	known := len(m.copies)
	for _, file := range offers {
		sameSize := func(f *objfile.File) bool { return f.Size == file.Size }
		if len(m.copies) == maxCopies || slices.ContainsFunc(m.copies, sameSize) {
			continue
		}
		if parsed := m.parse(file); parsed != nil {
			m.copies = append(m.copies, parsed)
			m.adopt(parsed)
		}
	}
	m.places = slices.Concat(offers, m.places)[:min(len(offers)+len(m.places), maxCopies)]
	for _, file := range offers {
		m.findDebugFiles(file)
	}
	for _, file := range m.copies[known:] {
		if !m.hasSymtab {
			m.adoptMiniDebugInfo(file)
		}
	}
}

func (m *module) parse(file File) *objfile.File {
	if file.Contents == nil || file.Size <= 0 {
		m.report(unreadable, fmt.Errorf("read %s: it is empty, or was added without its Contents or Size", file.Path))
		return nil
	}
	if !m.checkReadable(file.Contents, file.Path) {
		return nil
	}
	parsed, err := objfile.Parse(file.Contents, file.Size, file.Path)
	m.report(unreadable, err)
	return parsed
}

// adopt uses whatever names a file has.
func (m *module) adopt(file *objfile.File) {
	m.changed()
	m.report(badSymbols, file.Damage)
	m.hasSymtab = m.adoptSymbols(file, elf.SHT_SYMTAB) || m.hasSymtab
	if slices.Contains(m.copies, file) {
		m.adoptSymbols(file, elf.SHT_DYNSYM)
		if m.goTable == nil {
			m.adoptGoTable(file)
		}
	}
	if dwarf := debuginfo.New(file, m.arena, m.owner.abbrevs); dwarf != nil {
		dwarf.Split = m.splitFiles(file)
		m.dwarfs = append(m.dwarfs, dwarf)
	}
}

func (m *module) adoptSymbols(file *objfile.File, kind elf.SectionType) bool {
	table, err := file.SymbolTable(kind)
	m.report(badSymbols, err)
	if table != nil {
		m.symbols = append(m.symbols, &symbolIndex{table: table})
	}
	return table != nil
}

func (m *module) adoptMiniDebugInfo(file *objfile.File) {
	unpacker, size, err := file.MiniDebugInfo()
	m.report(badSymbols, err)
	if unpacker == nil {
		return
	}
	var contents io.ReaderAt
	var mini *objfile.File
	if contents, err = m.arena.Keep(unpacker, size); err == nil {
		mini, err = objfile.Parse(contents, size, ".gnu_debugdata")
	}
	if err != nil {
		m.report(badSymbols, fmt.Errorf("unpack the MiniDebugInfo of %s: %w", file.Path, err))
		return
	}
	m.adoptSymbols(mini, elf.SHT_SYMTAB)
}

// recovered withdraws the report of a problem that has gone away.
func (m *module) recovered(from error) {
	if problem := m.trouble.Load(); problem != nil && errors.Is(problem.Err, from) {
		m.trouble.Store(nil)
	}
}

func (m *module) symbol(kind symbolKind, addr uint64) string {
	var found []candidate
	for _, index := range m.symbols {
		var err error
		if found, err = index.covering(found, m.arena, kind, addr); err != nil {
			m.report(badSymbols, fmt.Errorf("index the symbols of %s: %w", m.path, err))
		}
	}
	if len(found) == 0 {
		return ""
	}
	return slices.MinFunc(found, comparePreference).name
}

func (m *module) resolve(offset uint64) (lines []Line) {
	m.locked(func() {
		for _, file := range m.copies {
			if addr, ok := file.Addr(offset); ok {
				if lines = goLines(m.goTable, addr); lines == nil {
					lines = combine(m.symbol(codeSymbol, addr), m.frames(addr))
				}
				break
			}
		}
		if len(lines) == 0 {
			for _, file := range slices.Concat(m.copies, m.opened) {
				m.checkReadable(file, file.Path)
			}
		}
	})
	return lines
}

func (m *module) frames(addr uint64) []debuginfo.Frame {
	for _, dwarf := range m.dwarfs {
		frames, err := dwarf.Lookup(addr)
		m.report(badDWARF, err)
		if len(frames) > 0 {
			return frames
		}
	}
	return nil
}

// combine names the outermost frame after the symbol, so that a function has the same name with
// and without debug information, and leaves out frames that have no name.
func combine(symbol string, frames []debuginfo.Frame) (lines []Line) {
	if len(frames) == 0 {
		frames = []debuginfo.Frame{{}}
	}
	for i, frame := range frames {
		outermost := i == len(frames)-1
		if outermost {
			frame.LinkageName = cmp.Or(symbol, frame.LinkageName)
		}
		line := Line{SystemName: frame.LinkageName, File: frame.File, Line: frame.Line}
		switch {
		case frame.LinkageName != "":
			line.Function = readable(frame.LinkageName)
		case len(frame.Name) > 0:
			line.Function = qualified(frame.Name)
			line.SystemName = line.Function
		case outermost:
			return nil
		default:
			continue
		}
		lines = append(lines, line)
	}
	return lines
}

func (m *module) resolveData(addr uint64) (name string) {
	m.version()
	m.locked(func() { name = readable(m.symbol(dataSymbol, addr)) })
	return name
}

func (m *module) close() {
	m.locked(func() {
		m.closed = true
		m.download.stop()
		m.arena.Release()
		for _, file := range m.opened {
			file.Close()
		}
	})
}
