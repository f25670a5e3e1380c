package inline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

const (
	// maxPause bounds the wait for a thread that does not stop, in which the others run, and then
	// the calls that the process makes for us.
	maxPause = 5 * time.Second
	// maxSignalDepth is how much of each stack is searched for the frames of signal handlers.
	maxSignalDepth = 256 << 10
)

// injection is one run of Inject.
type injection struct {
	*survey
	process *proc.Process
	mem     memory
	// diversions lead to areas that exist; unmapped targets have no area yet.
	diversions []diversion
	unmapped   []target
}

// Inject maps the library into a running process, unless it is there, and diverts to it every
// allocator that it does not see yet. extra is as for allocator.Find. No uprobe may be on those
// functions, and if the process is a child, nothing may wait for it meanwhile. Of files, it needs
// those whose code was copied to anonymous memory, which the process's mappings no longer name.
//
// Every step leaves the process correct, so Inject may be killed anywhere, and run again.
// If the process exits meanwhile, the error is proc.ErrGone.
func Inject(p *proc.Process, extra []allocator.Function, files ...hook.Mapped) error {
	return p.OrGone(inject(p, extra, files, ptrace.Undisturbed))
}

// stopper stops every thread of a process while f runs.
type stopper func(ctx context.Context, p *proc.Process, f func([]*ptrace.Thread) error) error

func inject(p *proc.Process, extra []allocator.Function, files []hook.Mapped, stop stopper) error {
	mem, err := openMemory(p)
	if err != nil {
		return err
	}
	defer mem.file.Close()
	in := &injection{process: p, mem: mem}
	if in.survey, err = takeSurvey(p, mem, extra, files); err != nil {
		return err
	}
	if err := in.reuseAreas(); err != nil {
		return err
	}
	if len(in.unmapped) > 0 || slices.ContainsFunc(in.diversions, func(d diversion) bool { return !mem.holds(d.At, d.patch()) }) {
		if err := whileStopped(p, stop, in.divert); err != nil {
			return err
		}
	}
	if state, err := in.image.get("state"); err != nil || state != stateDormant {
		return err
	}
	return in.image.set(assignment{"state", stateReady})
}

func whileStopped(p *proc.Process, stop stopper, f func(context.Context, []*ptrace.Thread) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), maxPause)
	defer cancel()
	return stop(ctx, p, func(threads []*ptrace.Thread) error {
		calls, cancel := context.WithTimeout(context.Background(), maxPause)
		defer cancel()
		return f(calls, threads)
	})
}

// reuseAreas looks for each target's area among those of earlier injections.
func (in *injection) reuseAreas() (err error) {
	var areas []uint64
	if in.image != nil {
		areas, err = in.image.areas()
	}
	for _, t := range in.targets {
		reused := slices.ContainsFunc(areas, func(addr uint64) bool {
			area, diversions, err := t.buildArea(in.image, addr)
			matches := err == nil && in.mem.holds(addr, area)
			if matches {
				in.diversions = append(in.diversions, diversions...)
			}
			return matches
		})
		if !reused {
			in.unmapped = append(in.unmapped, t)
		}
	}
	return err
}

func (in *injection) divert(ctx context.Context, threads []*ptrace.Thread) error {
	mappings, err := in.process.Maps()
	if err != nil {
		return err
	}
	if in.image == nil && slices.ContainsFunc(mappings, isLibrary) {
		return ErrBusy
	}
	patched, err := in.checkEntries()
	if err != nil {
		return err
	}
	if len(in.unmapped) > 0 {
		code, err := placeCode(in.mem, in.spares, mappings)
		if err != nil {
			return err
		}
		err = ptrace.WithCaller(ctx, in.process, in.mem.file, threads, code, func(c *ptrace.Caller) error { return in.mapAll(c, code) })
		if err != nil {
			return err
		}
	}
	if err := cmp.Or(in.setPermissions(threads), in.image.addGuards(mappings)); err != nil {
		return err
	}
	moved := map[uint64]uint64{}
	for _, d := range in.diversions {
		if !patched[d.At] {
			maps.Copy(moved, d.moved)
		}
	}
	if err := moveThreads(in.mem, threads, mappings, moved); err != nil {
		return err
	}
	// The functions that free go first, so that no block is sampled whose free would be missed.
	slices.SortStableFunc(in.diversions, func(a, b diversion) int { return cmp.Compare(b.Role, a.Role) })
	for _, d := range in.diversions {
		if err := in.mem.write(d.At, d.patch()); err != nil {
			return fmt.Errorf("divert %q: %w", d.name, err)
		}
	}
	return nil
}

// checkEntries makes sure that each function is as its file has it, but for the patches of
// earlier injections, whose addresses it returns.
func (in *injection) checkEntries() (map[uint64]bool, error) {
	var records []record
	if in.image != nil {
		var err error
		if records, err = in.image.patchesInPlace(); err != nil {
			return nil, err
		}
	}
	patched := map[uint64]bool{}
	for _, t := range in.targets {
		for _, s := range t.sites {
			original := s.code.Code[:min(len(s.code.Code), entryBytes)]
			found, err := in.mem.read(s.code.Addr, len(original))
			if err != nil {
				return nil, err
			}
			for _, r := range records {
				if offset := r.At - s.code.Addr; offset < uint64(len(found)) {
					copy(found[offset:], r.original())
					patched[r.At] = true
				}
			}
			if !slices.Equal(found, original) {
				return nil, fmt.Errorf("%q in %q is not as in its file: a uprobe, a debugger or another hook is on it", s.Name, t.path)
			}
		}
	}
	return patched, nil
}

func (in *injection) mapAll(c *ptrace.Caller, code uint64) (err error) {
	if in.image == nil {
		if in.image, err = mapLibrary(c, in.mem, code); err != nil {
			return err
		}
	}
	for _, t := range in.unmapped {
		diversions, err := mapArea(c, in.process, in.image, t)
		if err != nil {
			return err
		}
		in.diversions = append(in.diversions, diversions...)
	}
	return nil
}

// moveThreads takes threads off instructions that are about to be overwritten. One that a signal
// interrupted there has the address on its stack; a stale copy of it is changed too, to no effect.
func moveThreads(mem memory, threads []*ptrace.Thread, mappings []proc.Mapping, moved map[uint64]uint64) error {
	if len(moved) == 0 {
		return nil
	}
	from := slices.Sorted(maps.Keys(moved))
	patches := span{from[0], from[len(from)-1] - from[0] + 1}
	for _, t := range threads {
		if pc, ok := moved[t.Regs.PC()]; ok {
			if err := t.SetPC(pc); err != nil {
				return err
			}
		}
		sp := t.Regs.SP() &^ (wordBytes - 1)
		i, _ := slices.BinarySearchFunc(mappings, sp+1, func(m proc.Mapping, addr uint64) int { return cmp.Compare(m.End, addr) })
		if i == len(mappings) || sp < mappings[i].Start {
			continue
		}
		// A read ends early at a guard page, and the stack with it. The rest reads as zero.
		stack, err := mem.words(sp, int(min(mappings[i].End-sp, maxSignalDepth)/wordBytes))
		if err != nil && !errors.Is(err, unix.EIO) {
			return fmt.Errorf("read the stack of thread %d: %w", t.TID, err)
		}
		for j, word := range stack {
			if patches.holds(word) && moved[word] != 0 {
				if err := mem.write(sp+uint64(j)*wordBytes, byteOrder.AppendUint64(nil, moved[word])); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// Unpatch gives the diverted functions their own code back. The library stays mapped, since a
// thread may be in it. Unpatch does nothing to a process with no diverted function, and returns
// ErrBusy while any Control of it is open.
//
// Call it when detaching, and before a uprobe goes on any allocator: ours go past a function's
// first instruction, where the kernel would run the file's code and then the middle of our jump.
func Unpatch(p *proc.Process) error { return p.OrGone(unpatch(p)) }

func unpatch(p *proc.Process) error {
	mem, err := openMemory(p)
	if err != nil {
		return err
	}
	defer mem.file.Close()
	return eachFile(p, isLibrary, func(file *objfile.File, m proc.Mapping) error {
		if !hook.IsLibrary(file) {
			return nil
		}
		library, err := openImage(mem, file, m)
		if err != nil {
			return err
		}
		if records, err := library.patchesInPlace(); len(records) == 0 {
			return err
		}
		if err := library.lock(); err != nil {
			return err
		}
		return whileStopped(p, ptrace.Undisturbed, func(ctx context.Context, threads []*ptrace.Thread) error {
			if err := restore(library); err != nil {
				return err
			}
			var spares []spare
			if spare, ok := findSpare(file, m, library.base); ok {
				spares = append(spares, spare)
			}
			unmapRings(ctx, p, library, threads, spares) // if it fails, they stay mapped but empty
			return nil
		})
	})
}

func restore(library *image) error {
	records, err := library.patchesInPlace()
	preloaded, preloadedErr := library.isPreloaded()
	if err := cmp.Or(err, preloadedErr); err != nil {
		return err
	}
	if !preloaded {
		if err := library.set(assignment{"state", stateDormant}); err != nil {
			return err
		}
	}
	slices.SortStableFunc(records, func(a, b record) int { return cmp.Compare(a.Role, b.Role) })
	for _, r := range records {
		if err := library.write(r.At, r.original()); err != nil {
			return err
		}
	}
	return nil
}
