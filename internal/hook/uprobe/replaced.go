package uprobe

import (
	"slices"

	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/uprobe/textguard"
)

// listProbedAddresses returns the link-time address of every probe of the file, sorted.
func (pl *plan) listProbedAddresses() []uint64 {
	sites := pl.functionSites()
	addresses := slices.Concat(sites.Exits, sites.ArgumentExits)
	for _, entry := range sites.Entries {
		addresses = append(addresses, entry.At)
	}
	for _, probe := range pl.file.USDTs {
		addresses = append(addresses, probe.Addr)
	}
	slices.Sort(addresses)
	return addresses
}

// guardText protects the process in case it replaces the file's text with a copy.
func (l *Links) guardText(t hook.Target, pl *plan) {
	file := pl.file
	info, err := file.OS().Stat()
	if err != nil || file.IsLibrary {
		return
	}
	watch := &textguard.Watch{PID: t.Process.PID, FileSize: info.Size(), Breakpoint: detour.Breakpoint(file.ELF.Machine)}
	for _, address := range pl.listProbedAddresses() {
		if original := file.ReadAddr(address, textguard.SiteBytes); len(original) >= len(watch.Breakpoint) {
			watch.Sites = append(watch.Sites, textguard.Site{Offset: pl.offset(address), Original: original})
		}
	}
	if len(watch.Sites) == 0 {
		return
	}
	path := file.Path
	watch.Replaced = func(pid int) {
		if pid == watch.PID {
			l.noteReplacedText(path)
		}
	}
	watch.Continued = func(pid int, err error) {
		if err != nil {
			l.kernel.Fail("a process that replaced the code of "+path+" with a copy may die of SIGTRAP", err)
		}
		l.kernel.Warn("replaced "+path, "the code of "+path+" was replaced with a copy, as for huge pages, where no uprobe reaches: from here on the process has no live heap, and its allocations are missing: use -hook inline", "pid", pid)
	}
	switch err := watch.Start(); {
	case err == nil:
		l.watches = append(l.watches, watch)
	case path == t.Executable && !t.Process.IsExiting(): // it is programs, not libraries, that get copied in practice
		l.kernel.Warn("unguarded", "a program with a linked-in allocator dies if it moves its code to huge pages while it is probed: attach after its start-up, or use -hook inline", "process", t.Name, "reason", err)
	}
}

func (l *Links) noteReplacedText(path string) {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	l.replacedPath, l.replacementUnreported = path, true
}

// checkTextInPlace fails if the process's current program has replaced probed text.
func (l *Links) checkTextInPlace(t hook.Target) error {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	l.replacementUnreported = false
	if t.Execs != l.execs {
		l.replacedPath = ""
	}
	if l.replacedPath != "" {
		return newCopiedError(l.replacedPath)
	}
	return nil
}

func newCopiedError(path string) error {
	return hook.Unsupported("the code of " + path + " was copied to anonymous memory, as for huge pages, where no uprobe reaches: use -hook inline")
}
