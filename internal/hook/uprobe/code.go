package uprobe

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// checkReachable says why a uprobe on the file would miss this mapping of it, or harm the process.
func (pl *plan) checkReachable(t hook.Target, file hook.Mapped, functions bool) error {
	var err error
	switch {
	case file.Region.Copied && (file.HoldsAllocator() || !functions):
		err = newCopiedError(file.Path)
	case file.Region.Copied:
	default:
		if err = t.Process.CheckProbeable(file.Region.Mapping, file.OS()); err != nil && !errors.Is(err, proc.ErrCopiedUp) && !t.Process.IsExiting() {
			pl.kernel.Warn("overlay "+file.Path, "if overlayfs has copied this file up since it was mapped, its calls are missed", "file", file.Path, "error", err)
			err = nil
		}
		if err == nil && functions {
			err = pl.checkUnpatched(t, file)
		}
	}
	if err != nil && file.WasUnloaded(t.Process) {
		return nil
	}
	return err
}

// checkUnpatched refuses code that differs from its file. The kernel runs a probed instruction as
// the file has it, so a probe on a function that another tool has diverted would crash the process.
func (pl *plan) checkUnpatched(t hook.Target, file hook.Mapped) error {
	const jumpBytes = 4 // enough to see any diversion begin
	memory, err := t.Process.OpenFile("mem", os.O_RDONLY)
	if err != nil {
		return err
	}
	defer memory.Close()
	breakpoint := detour.Breakpoint(file.ELF.Machine)
	for _, entry := range pl.functionSites().Entries {
		address, ok := file.Address(entry.Addr)
		if !ok {
			continue
		}
		original := file.ReadAddr(entry.Addr, min(entry.At-entry.Addr, 256)+jumpBytes)
		inMemory := make([]byte, len(original))
		n, _ := memory.ReadAt(inMemory, int64(address)) // what is no longer mapped cannot run
		for i, step := 0, len(breakpoint); i+step <= n; i += step {
			if got := inMemory[i : i+step]; !bytes.Equal(got, original[i:i+step]) && !bytes.Equal(got, breakpoint) {
				return fmt.Errorf("%s is patched in memory, so a uprobe on it is unsafe: if the inline hook did that, use -hook auto", entry.Name)
			}
		}
	}
	return nil
}

// repairCopy takes our breakpoints out of code that the process has copied to anonymous memory. The
// kernel does not know them there, so the first thread to reach one would die of SIGTRAP.
func (pl *plan) repairCopy(t hook.Target, file hook.Mapped) error {
	if !file.Region.Copied {
		return nil
	}
	memory, err := t.Process.OpenFile("mem", os.O_RDWR)
	if err != nil {
		return err
	}
	defer memory.Close()
	breakpoint := detour.Breakpoint(file.ELF.Machine)
	found := make([]byte, len(breakpoint))
	for _, linked := range pl.listProbedAddresses() {
		address, ok := file.Address(linked)
		if n, _ := memory.ReadAt(found, int64(address)); ok && n == len(found) && bytes.Equal(found, breakpoint) {
			if _, err := memory.WriteAt(file.ReadAddr(linked, uint64(len(found))), int64(address)); err != nil {
				return fmt.Errorf("take a breakpoint out of the copied code of %s: %w", file.Path, err)
			}
		}
	}
	return nil
}
