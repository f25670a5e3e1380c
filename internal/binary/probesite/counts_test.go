package probesite

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/allocator/elftest"
	"github.com/allocprof/allocprof/internal/testenv"
)

const (
	// Sizes of one class, so that a block can grow in place from the first to the second.
	smaller, small = 120, 128
	large          = 640_000
)

var (
	takesSize  = regexp.MustCompile(`size|Pvm|sdallocx`)
	smallOnly  = regexp.MustCompile(`small|expand|xallocx`)
	needsBlock = regexp.MustCompile(`expand|allocx`)
)

// exercise is a C program with one function, a site, for each way to call each allocator function.
type exercise struct {
	sites, calls strings.Builder
	// want holds each site's allocated and live bytes.
	want map[string][2]int64
}

func (e *exercise) site(name, body string, allocated, live int64) string {
	name = fmt.Sprintf("site%d_%s", len(e.want), name)
	e.want[name] = [2]int64{allocated, live}
	fmt.Fprintf(&e.sites, "__attribute__((noipa)) void *%s(void *p) { %s; __asm__ volatile(\"\" : \"+r\"(p)); return p; }\n", name, body)
	return name
}

// call spells a call of f, guessing from its name the arguments that allocprof does not read.
func call(f allocator.Function, size int64) string {
	args := make([]string, 6)
	set := func(position int, value any) {
		if position >= 0 {
			args[position] = fmt.Sprint(value)
		}
	}
	if set(f.SizeArg, size); f.CountArg >= 0 {
		set(f.SizeArg, size/2)
	}
	set(f.CountArg, 2)
	set(f.PointerArg, "p")
	set(f.OutArg, "&p")
	var others []string
	if strings.Contains(f.Name, "heap") {
		others = append(others, "mi_heap_get_default()")
	}
	if f.Role == allocator.Free && takesSize.MatchString(f.Name) {
		others = append(others, fmt.Sprint(size))
	}
	if strings.Contains(f.Name, "align") {
		others = append(others, "64")
	}
	for i := range args {
		if args[i] == "" {
			args[i], others = append(others, "0")[0], others[min(1, len(others)):]
		}
	}
	text := fmt.Sprintf("call%s((long)%s)", f.Name, strings.Join(args, ", (long)"))
	if f.Role != allocator.Free && f.OutArg < 0 && !f.InPlace {
		text = "p = " + text
	}
	return text
}

func (e *exercise) add(f allocator.Function) {
	fmt.Fprintf(&e.sites, "void *call%s(long, ...) __asm__(\"%[1]s\");\n", f.Name)
	victim := func(size int64) string {
		return e.site("before_"+f.Name, fmt.Sprintf("p = memalign(64, %d)", size), size, 0) + "(0)"
	}
	if f.Role == allocator.Free {
		fmt.Fprintf(&e.calls, "%s(%s);\n", e.site(f.Name, call(f, small), 0, 0), victim(small))
		return
	}
	for _, size := range []int64{small, large} {
		var olds []string
		if f.Role == allocator.Realloc {
			olds = append(olds, "")
		}
		if f.Role == allocator.Alloc || !needsBlock.MatchString(f.Name) {
			olds = append(olds, "0")
		}
		for _, old := range olds {
			if size == large && smallOnly.MatchString(f.Name) {
				continue
			}
			if old == "" {
				old = victim(smaller)
			}
			// The allocator itself confirms that the size went in the right argument.
			fmt.Fprintf(&e.calls, "if (malloc_usable_size(%s(%s)) < %d) abort();\n", e.site(f.Name, call(f, size), size, size), old, size)
		}
	}
}

func TestEveryFunctionCountsOnce(t *testing.T) {
	testenv.Root(t)
	allocprof := filepath.Join(t.TempDir(), "allocprof")
	testenv.Run(t, "go", "build", "-o", allocprof, "../../../cmd/allocprof")
	for _, library := range []string{"libc.so.6", "libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"} {
		t.Run(library, func(t *testing.T) {
			e := exercise{want: map[string][2]int64{}}
			for _, function := range allocator.Find(elftest.Open(t, testenv.Library(t, library)), nil).Functions {
				e.add(function)
			}
			source, output := filepath.Join(t.TempDir(), "exercise.c"), filepath.Join(t.TempDir(), "heap.pb.gz")
			text := fmt.Sprintf("#include <malloc.h>\n#include <stdlib.h>\nvoid *mi_heap_get_default(void);\n%sint main(void) {\n%s}\n", &e.sites, &e.calls)
			if err := os.WriteFile(source, []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
			testenv.Run(t, allocprof, "-hook", "uprobe", "-interval", "1", "-o", output, "--", testenv.Build(t, source, library))
			got := bytesByLeaf(t, output)
			if len(e.want) == 0 {
				t.Fatal("no function of the allocator was found")
			}
			for site, want := range e.want {
				if got[site] != want {
					t.Errorf("%s allocated and kept %v bytes, want %v", site, got[site], want)
				}
			}
		})
	}
}

func bytesByLeaf(t *testing.T, path string) map[string][2]int64 {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	heap, err := profile.ParseData(data)
	if err != nil {
		t.Fatal(err)
	}
	const allocSpace, inuseSpace = 1, 3
	sums := map[string][2]int64{}
	for _, sample := range heap.Sample {
		if lines := sample.Location[0].Line; len(lines) > 0 {
			leaf := lines[0].Function.Name
			sums[leaf] = [2]int64{sums[leaf][0] + sample.Value[allocSpace], sums[leaf][1] + sample.Value[inuseSpace]}
		}
	}
	return sums
}
