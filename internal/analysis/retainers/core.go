package retainers

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/corefile"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/symbolize"
)

// AnalyzeCore analyses the core at path. sysroot, if not empty, is a folder with the process's files.
func AnalyzeCore(ctx context.Context, path, sysroot string, symbols symbolize.Options) (*Result, error) {
	result, err := analyzeCore(ctx, path, sysroot, symbols)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Path == path {
		err = fmt.Errorf("%w: check the path, and who may read it", pathErr.Err)
	}
	if err != nil {
		return nil, fmt.Errorf("find retainers in %s: %w", human.Text(path), err)
	}
	return result, nil
}

func analyzeCore(ctx context.Context, path, sysroot string, symbols symbolize.Options) (*Result, error) {
	if info, err := os.Stat(sysroot); sysroot != "" && (err != nil || !info.IsDir()) {
		return nil, fmt.Errorf("-sysroot %s is not a folder: give the one that has the program", human.Text(sysroot))
	}
	core, err := corefile.Open(path)
	if err != nil {
		return nil, err
	}
	defer core.Close()
	source := core.Load(sysroot)
	memory, err := core.Read(ctx)
	if err != nil {
		return nil, err
	}
	files := modulesOf(source, symbols)
	defer files.close()
	files.load(core.Mappings)

	result := &Result{PID: core.PID, Comm: core.Comm, Time: core.Time, Core: path}
	if memory.Cut > 0 {
		result.note("%s, so %s of memory is missing: blocks may be too, and none is called unreachable", core.CutShort(), human.Bytes(float64(memory.Cut)))
	}
	if memory.Omitted > 0 {
		result.note("the core leaves out %s of writable memory, which was never touched, marked MADV_DONTDUMP or filtered by coredump_filter, so no block is called unreachable",
			human.Bytes(float64(memory.Omitted)))
	}
	noteMissingFiles(result, core.Executable, source.Missing, files.unopened)
	heap, err := heapOf(momentOf(core, memory, files), files, result)
	if err != nil && memory.Cut > 0 {
		return nil, fmt.Errorf("%s, and has too little of the heap to walk it: dump it again with more room", core.CutShort())
	}
	if err != nil {
		for _, note := range result.Notes {
			err = fmt.Errorf("%w; also, %s", err, note)
		}
		return nil, err
	}
	return result, findHolders(ctx, heap, files, Options{}, result)
}

func momentOf(core *corefile.Core, memory *corefile.Memory, files *modules) *moment {
	m := &moment{image: memory.Image, isCore: true}
	for _, dumped := range core.Threads {
		pointer, inSyscall := describeDumped(&dumped)
		t := thread{id: dumped.ID, sp: dumped.Regs.SP(), pointer: pointer, registers: dumped.Regs.Words()}
		if !inSyscall || vectorsSurviveCalls {
			t.registers = slices.Concat(t.registers, dumped.Vectors)
		}
		m.threads = append(m.threads, t)
		if inSyscall {
			continue
		}
		if m.running++; files.inMalloc(dumped.Regs.PC()) {
			m.unsettled++
		}
	}
	return m
}

// noteMissingFiles takes over the unopened files, for which a core has a remedy of its own.
func noteMissingFiles(result *Result, executable string, missing, unopened map[string]error) {
	const remedy = "give the folder that has the same build with -sysroot"
	maps.Copy(missing, unopened)
	clear(unopened)
	reason := func(path string) string {
		if errors.Is(missing[path], fs.ErrNotExist) {
			return human.Text(path) + " is not there"
		}
		return human.Text(missing[path].Error())
	}
	if missing[executable] != nil {
		result.note("the executable is missing, so its globals have no names or types: %s; %s", reason(executable), remedy)
		delete(missing, executable)
	}
	if paths := slices.Sorted(maps.Keys(missing)); len(paths) > 0 {
		result.note("libraries are missing (%d), so their globals have no names or types: %s; %s", len(paths), reason(paths[0]), remedy)
	}
}

// explainCore gives the likely cause of a heap in a core that does not validate.
func (w *walk) explainCore() string {
	if w.unsettled > 0 {
		return "a thread was inside malloc or free, which may have crashed on a damaged heap: if not, dump it again"
	}
	return "a thread was in the middle of changing it, gcore left out memory that is marked MADV_DONTDUMP, " +
		"the layout of this version is not known, or the program wrote over it"
}
