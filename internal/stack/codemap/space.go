package codemap

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/unwind"
)

// MaxRegions limits the executable mappings of one process. Stacks through any more are truncated.
const MaxRegions = 16384

// Region is an executable mapping. Object is nil unless it is of an ELF file that could be opened.
type Region struct {
	proc.Mapping
	Object *Object
	// Copied says that anonymous memory has taken the place of this part of Object's text, and
	// holds the same code. Mapping is still the file's. No uprobe reaches such code.
	Copied bool
	code   *code // nil for generated code
}

// Unopened reports whether the region is of a file that could not be read.
func (r Region) Unopened() bool { return r.Inode != 0 && r.Object == nil && r.code != nil }

// Space is the executable mappings of one process. The kernel reports no unmapping, so a region
// stays until another takes its place, or Release finds it gone.
type Space struct {
	files   *Files
	process *proc.Process // nil if it was gone before we heard of it
	root    *root
	// regions is sorted, and shared with forked children until either changes it.
	regions   []Region
	last      int
	generated *code
	unloads   unloads
}

// NewSpace reads a process's present mappings.
func (f *Files) NewSpace(p *proc.Process) (*Space, error) {
	s := &Space{files: f, process: p}
	if err := s.Reload(); err != nil {
		return nil, err
	}
	return s, nil
}

// EmptySpace has no mappings, and only the process's root.
func (f *Files) EmptySpace(p *proc.Process) (*Space, error) {
	root, err := f.rootOf(p)
	return &Space{files: f, root: root}, err
}

// Reload adds the present mappings, for when events were lost.
func (s *Space) Reload() error {
	if s.process == nil {
		return proc.ErrGone
	}
	root, err := s.files.rootOf(s.process)
	if err != nil {
		return err
	}
	s.root = root
	mappings, err := s.process.Maps()
	for i, m := range mappings {
		if !m.Exec {
			continue
		}
		if object := s.Map(m); object != nil || !isAnonymous(m) || isKernels(m) {
			continue
		}
		for _, copied := range s.copiesIn(m, s.textBeside(mappings, i)) {
			s.place(copied)
		}
	}
	return err
}

// Fork returns the space of a child, which may be nil.
func (s *Space) Fork(child *proc.Process) *Space {
	for _, r := range s.regions {
		delete(s.files.unused, r.Object) // the parent may have unloaded it after the fork
	}
	return &Space{files: s.files, process: child, root: s.root, regions: s.regions}
}

// Clear empties the space, as exec does.
func (s *Space) Clear() {
	s.End()
	s.regions, s.generated, s.unloads = nil, nil, unloads{}
	if s.process == nil {
		return
	}
	// A container's first process changes its root just before it execs. If the new one cannot be
	// opened, a file that is not in the old one is counted as unopened.
	if root, err := s.files.rootOf(s.process); err == nil {
		s.root = root
	}
}

// End reads the last names of JIT code, before the process's perf map can be removed.
func (s *Space) End() {
	if s != nil && s.generated != nil {
		s.files.symbols.RefreshPerfMap(s.generated.model.Key)
	}
}

// Open opens a regular file inside the process's root.
func (s *Space) Open(path string) (*os.File, error) { return s.root.Open(path) }

// Regions returns the mappings by address. The result must not be changed.
func (s *Space) Regions() []Region { return s.regions }

// Map records a new executable mapping, and returns its object, if it has one. Anonymous memory
// has one only if it holds a copy of the text that it replaces: see Region.Copied.
func (s *Space) Map(m proc.Mapping) *Object {
	region := s.identify(m)
	var copies []Region
	if region.code == nil {
		first, end := s.overlapping(m)
		copies = s.copiesIn(m, s.regions[first:end])
	}
	object := s.place(region)
	for _, copied := range copies {
		object = s.place(copied)
	}
	return object
}

func (s *Space) overlapping(m proc.Mapping) (first, end int) {
	first, _ = slices.BinarySearchFunc(s.regions, m.Start+1, func(r Region, at uint64) int { return cmp.Compare(r.End, at) })
	end, _ = slices.BinarySearchFunc(s.regions, m.End, func(r Region, at uint64) int { return cmp.Compare(r.Start, at) })
	return first, end
}

// place puts a region over whatever is there, and returns its object if there was room.
func (s *Space) place(region Region) *Object {
	m := region.Mapping
	first, end := s.overlapping(m)
	replacement := []Region{region}
	if first < end {
		before, after := s.regions[first], s.regions[end-1]
		if region.code == nil && before.code == nil && before.Start <= m.Start && m.End <= before.End {
			return nil // a JIT compiler flipping the protection of its pages
		}
		if before.Start < m.Start {
			before.End = m.Start
			replacement = []Region{before, region}
		}
		if after.End > m.End {
			after.Offset, after.Start = after.Offset+m.End-after.Start, m.End
			replacement = append(replacement, after)
		}
	}
	if len(s.regions)-(end-first)+len(replacement) > MaxRegions {
		s.files.Unopened++
		return nil
	}
	s.regions = slices.Concat(s.regions[:first], replacement, s.regions[end:])
	if region.Object != nil {
		delete(s.unloads.objects, region.Object)
		s.unloads.next, s.unloads.pause = time.Time{}, 0
	}
	return region.Object
}

func (s *Space) identify(m proc.Mapping) Region {
	region := Region{Mapping: m}
	if m.Path == "[vdso]" {
		region.code = s.files.vdso
	} else if isKernels(m) {
		region.code = s.files.named(m.Path)
	}
	if m.Inode == 0 || region.code != nil {
		return region
	}
	object, err := s.objectOf(m)
	if err == nil {
		region.Object, region.code = object, object.code
	} else if !isAnonymous(m) {
		region.code = s.files.named(m.Path)
		s.files.Unopened++
	}
	return region
}

// isKernels reports whether the kernel supplies the code, as in [vdso] and [uprobes].
func isKernels(m proc.Mapping) bool {
	return strings.HasPrefix(m.Path, "[") && !strings.HasPrefix(m.Path, "[anon") && m.Path != "[heap]"
}

// isAnonymous includes the kinds of anonymous memory that the kernel gives an inode.
func isAnonymous(m proc.Mapping) bool {
	return m.Inode == 0 || strings.HasPrefix(m.Path, "/memfd:") || m.Path == "/dev/zero" || m.Path == "/anon_hugepage"
}

func (s *Space) objectOf(m proc.Mapping) (*Object, error) {
	file, err := s.open(m)
	if err != nil {
		return nil, err
	}
	return s.files.adopt(file, m.Path, s.root)
}

func (s *Space) open(m proc.Mapping) (*os.File, error) {
	if s.process != nil {
		if file, err := s.process.OpenMapped(m); err == nil {
			return file, nil
		}
	}
	return s.root.OpenMapped(m)
}

func (s *Space) find(pc uint64) *Region {
	if s.last >= len(s.regions) || pc < s.regions[s.last].Start || pc >= s.regions[s.last].End {
		at := sort.Search(len(s.regions), func(i int) bool { return s.regions[i].End > pc })
		if at == len(s.regions) || pc < s.regions[at].Start {
			return nil
		}
		s.last = at
	}
	return &s.regions[s.last]
}

// FindRegion returns the mapping that has pc, or nil. The result must not be changed.
func (s *Space) FindRegion(pc uint64) *Region { return s.find(pc) }

// IsGenerated reports whether the region has code that was generated at run time.
func (r Region) IsGenerated() bool { return r.code == nil }

// Code implements unwind.Space.
func (s *Space) Code(pc uint64) (*unwind.Table, uint64, bool) {
	r := s.find(pc)
	if r == nil || r.code == nil {
		return nil, 0, r != nil
	}
	return r.code.table, pc - r.Start + r.Offset, true
}

// Frames appends the frames of a walk, leaf first, less the allocator's own at the leaf.
func (s *Space) Frames(frames []aggregate.Frame, pcs []uint64, complete bool) []aggregate.Frame {
	for _, pc := range pcs {
		var ok bool
		if frames, ok = s.AppendFrame(frames, pc); !ok {
			return append(frames, aggregate.Truncated)
		}
	}
	if !complete || len(frames) == 0 {
		frames = append(frames, aggregate.Truncated)
	}
	return frames
}

// AppendFrame is one step of Frames. It fails if no code is mapped at pc.
func (s *Space) AppendFrame(frames []aggregate.Frame, pc uint64) (_ []aggregate.Frame, ok bool) {
	r := s.find(pc)
	switch {
	case r == nil:
	case r.code == nil:
		frames = append(frames, aggregate.Frame{File: s.generatedCode().model, Offset: pc})
	case len(frames) > 0 || !s.files.owns(r.code, pc-r.Start+r.Offset):
		frames = append(frames, r.code.frame(pc-r.Start+r.Offset))
	}
	return frames, r != nil
}

// AboveAllocator cuts a walk from a page fault, which may be anywhere inside an allocator, to the allocator's caller.
func (s *Space) AboveAllocator(pcs []uint64) (callers []uint64, inAllocator bool) {
	const deepest = 24 // the frames that an allocator may have below its entry point
	for i, pc := range slices.Backward(pcs[:min(len(pcs), deepest)]) {
		if r := s.find(pc); r != nil && r.code != nil && s.files.owns(r.code, pc-r.Start+r.Offset) {
			return pcs[i+1:], true
		}
	}
	return pcs, false
}

func (s *Space) generatedCode() *code {
	if s.generated != nil {
		return s.generated
	}
	s.files.lastJIT++
	key := fmt.Sprint("jit:", s.files.lastJIT)
	s.generated = &code{model: &aggregate.File{Key: key, Path: aggregate.GeneratedCodePath}}
	s.files.codes[key] = s.generated
	if s.process == nil {
		return s.generated
	}
	// If the process has exited, its frames have no names.
	if perfMap, err := s.process.PerfMap(s.root.Root); err == nil {
		s.files.symbols.AddPerfMap(key, perfMap.Open)
	}
	return s.generated
}

func (s *Space) mark() {
	if s.generated != nil {
		s.generated.used = true
	}
	for _, r := range s.regions {
		if r.Object != nil {
			r.Object.used = true
		}
		if r.code != nil {
			r.code.used = true
		}
	}
}

// InHook reports whether an address is in the inline hook's library.
func (s *Space) InHook(pc uint64) bool {
	r := s.find(pc)
	return r != nil && r.code != nil && s.files.owns(r.code, pc-r.Start+r.Offset) && r.code.hook
}
