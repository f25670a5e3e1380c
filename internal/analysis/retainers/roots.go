package retainers

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	// Pointers with no symbol that lie this close are taken for one variable.
	maxFieldGap = 64
	// Beyond so many, variables without a symbol share one root a file.
	maxUnnamedRoots = 10_000
	// largeArray is a number of close pointers among which no other symbol is looked for.
	largeArray = 4096
	// unknownStackSize is how much is named as the stack of a thread that glibc did not start.
	unknownStackSize = 8 << 20
	// maxAddrs is how many pointers of a global can have their fields named in a path.
	maxAddrs = 4096
	tlsRoot  = "[TLS of thread"
)

// root is a place outside the heap, and the blocks that it points at.
type root struct {
	name   string
	blocks []uint32
	// weak marks a stack or a mapping, whose words may be leftovers. It holds only what no variable does.
	weak bool
	// addrs has where the first blocks are pointed to from, if the root is a global.
	addrs []uint64
}

type rootFinder struct {
	*heap
	files   *modules
	roots   []root
	byName  map[string]int
	unnamed int
}

// findRoots scans all memory outside the heap that may hold a live pointer.
func findRoots(ctx context.Context, h *heap, files *modules) []root {
	f := &rootFinder{heap: h, files: files, byName: map[string]int{}}
	taken := memimage.Merge(slices.Clone(h.owned))
	var threadParts []span
	stacks := findPthreadStacks(h.image, f.anonymous(taken))
	for _, t := range h.threads {
		threadParts = append(threadParts, f.scanThread(t, stackOf(h.image, stacks, t), taken)...)
	}
	for _, stack := range stacks {
		if stack.guarded && !slices.ContainsFunc(h.threads, func(t thread) bool { return stack.Contains(t.pointer) || stack.Contains(t.sp) }) {
			// A thread that the exit killed still held what was on its stack.
			if h.exiting {
				stack.control = stack.span
			}
			f.scan("[ended threads]", stack.control.Without(taken), true)
			threadParts = append(threadParts, stack.span)
		}
	}
	taken = memimage.Merge(append(taken, threadParts...))

	var moduleParts []span
	for _, m := range files.loaded {
		// The inline hook's data has the address of every sampled block.
		if !m.isHook {
			f.scanGlobals(ctx, m, taken)
		}
		moduleParts = append(moduleParts, m.segments...)
	}
	taken = memimage.Merge(append(taken, moduleParts...))
	// Another allocator's own records and its untracked blocks are in the rest, and cannot be told apart.
	if !h.partial {
		for _, m := range h.image.Mappings {
			f.scan(mappingName(m.Path), span{Start: m.Start, End: m.End}.Without(taken), false)
		}
	}
	// Blocks with several roots are named after the first two, and a symbol says the most.
	rank := func(r root) int {
		switch {
		case r.weak:
			return 3
		case r.addrs == nil:
			return 2
		case strings.Contains(r.name, "+0x"):
			return 1
		}
		return 0
	}
	for i := range f.roots {
		f.roots[i].weak = f.roots[i].addrs == nil && !strings.HasPrefix(f.roots[i].name, tlsRoot)
	}
	slices.SortFunc(f.roots, func(a, b root) int { return cmp.Or(rank(a)-rank(b), strings.Compare(a.name, b.name)) })
	return f.roots
}

func (h *heap) anonymous(taken []span) (parts []span) {
	for _, m := range h.image.Mappings {
		if memimage.IsAnonymous(&m) && m.Read {
			parts = append(parts, span{Start: m.Start, End: m.End}.Without(taken)...)
		}
	}
	return parts
}

func mappingName(path string) string {
	switch {
	case path == "" || path == "[heap]" || path == "/dev/zero":
		return "[anonymous memory]"
	case strings.HasPrefix(path, "["):
		return path
	}
	return "[data of " + filepath.Base(path) + "]"
}

// scanThread adds a thread's roots, and returns the memory that they account for. Below the stack
// pointer there are only leftovers, unless the thread is on another stack.
func (f *rootFinder) scanThread(t thread, stack span, taken []span) []span {
	name := fmt.Sprintf("[stack of thread %d]", t.id)
	for _, value := range t.registers {
		if block, ok := f.index.find(value); ok && !f.atNextHeader(value, block) {
			f.add(name, block)
		}
	}
	if m := f.image.MappingAt(t.sp); stack.Len() == 0 && m != nil && memimage.IsAnonymous(m) && f.files.at(t.sp) == nil {
		stack = span{Start: max(m.Start, t.sp-redZone), End: min(m.End, t.sp+unknownStackSize)}
	}
	live, locals := stack, threadLocals(t.pointer, f.files.tlsSize)
	if stack.Contains(t.sp) {
		live.Start = max(stack.Start, t.sp-redZone)
	}
	if live.Contains(t.pointer) {
		locals = span{Start: max(locals.Start, live.Start), End: min(locals.End, live.End)}
	}
	for _, part := range live.Without([]span{locals}) {
		f.scan(name, part.Without(taken), true)
	}
	f.scan(fmt.Sprintf("%s %d]", tlsRoot, t.id), locals.Without(taken), false)
	return []span{stack, locals}
}

// scan adds the pointers in parts to a root. A stack is littered with the allocator's own.
func (f *rootFinder) scan(name string, parts []span, isStack bool) {
	for _, part := range parts {
		for _, value := range f.image.Words(part) {
			if block, ok := f.index.find(value); ok && !(isStack && f.atNextHeader(value, block)) {
				f.add(name, block)
			}
		}
	}
}

func (f *rootFinder) add(name string, block uint32) *root {
	i := len(f.roots) - 1
	if i < 0 || f.roots[i].name != name {
		var ok bool
		if i, ok = f.byName[name]; !ok {
			i = len(f.roots)
			f.byName[name], f.roots = i, append(f.roots, root{name: name})
		}
	}
	f.roots[i].blocks = append(f.roots[i].blocks, block)
	return &f.roots[i]
}

func (f *rootFinder) addGlobal(name string, g global) {
	if r := f.add(name, g.block); len(r.addrs) < maxAddrs {
		r.addrs = append(r.addrs, g.addr)
	}
}

// global is a word in a module's data that points at a block.
type global struct {
	addr  uint64
	block uint32
}

func (f *rootFinder) scanGlobals(ctx context.Context, m *module, taken []span) {
	var parts []span
	for _, segment := range m.segments {
		parts = append(parts, segment.Without(taken)...)
	}
	var globals []global
	for _, part := range parts {
		for addr, value := range f.image.Words(part) {
			if block, ok := f.index.find(value); ok {
				globals = append(globals, global{addr, block})
			}
		}
	}
	if len(globals) == 0 {
		return
	}
	// The first look-up starts the download of a debug file, if there is a server to ask.
	f.files.symbolAt(m, globals[0].addr)
	f.files.symbols.Wait(ctx)

	var previous uint64
	var unnamed string
	f.splitBySymbol(m, globals, func(symbol string, same []global) {
		for _, g := range same {
			if symbol != "" {
				f.addGlobal(symbol, g)
				continue
			}
			if g.addr-previous > maxFieldGap {
				if f.unnamed++; f.unnamed <= maxUnnamedRoots {
					unnamed = fmt.Sprintf("%s+%#x", m.name(), g.addr-m.Start&^(memimage.PageSize-1))
				} else {
					unnamed = mappingName(m.file.Path)
				}
			}
			previous = g.addr
			f.addGlobal(unnamed, g)
		}
	})
}

// splitBySymbol bisects, so that an array of millions of pointers costs few look-ups.
func (f *rootFinder) splitBySymbol(m *module, globals []global, use func(symbol string, same []global)) {
	first, last := globals[0].addr, globals[len(globals)-1].addr
	symbol := f.files.symbolAt(m, first)
	isArray := len(globals) >= largeArray && (last-first)/uint64(len(globals)) <= maxFieldGap
	if len(globals) == 1 || (symbol != "" || isArray) && symbol == f.files.symbolAt(m, last) {
		use(symbol, globals)
		return
	}
	f.splitBySymbol(m, globals[:len(globals)/2], use)
	f.splitBySymbol(m, globals[len(globals)/2:], use)
}
