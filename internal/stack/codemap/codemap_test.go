package codemap

import (
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/symbolize"
)

func newFiles(t *testing.T) *Files {
	symbols := symbolize.New(symbolize.Options{})
	t.Cleanup(symbols.Close)
	return NewFiles(symbols, nil, func(*objfile.File) bool { return false })
}

// Whatever the order and overlap of mappings, each page shows the last one, and a child keeps
// what its parent had at the fork.
func TestLaterMappingsReplaceEarlierOnes(t *testing.T) {
	type page struct {
		path   string
		offset uint64
	}
	const pages = 40
	random := rand.New(rand.NewPCG(3, 4))
	check := func(s *Space, want [pages]page) {
		for pc, p := range want {
			frame := s.Frames(nil, []uint64{uint64(pc)}, true)[0]
			if p.path == "" && frame != aggregate.Truncated || p.path != "" && (page{frame.File.Path, frame.Offset}) != p {
				t.Fatalf("page %d is %v+%d, want %v", pc, frame.File.Path, frame.Offset, p)
			}
		}
	}
	for range 200 {
		var want [pages]page
		space := &Space{files: newFiles(t)}
		for range 12 {
			child, atFork := space.Fork(nil), want
			start := random.Uint64N(pages)
			m := proc.Mapping{Start: start, End: start + 1 + random.Uint64N(pages-start), Offset: random.Uint64N(99), Path: "[" + string('b'+random.Int32N(5)) + "]"}
			space.Map(m)
			for pc := m.Start; pc < m.End; pc++ {
				want[pc] = page{m.Path, pc - m.Start + m.Offset}
			}
			check(space, want)
			check(child, atFork)
		}
	}
}

func TestFilesStayOpenOnlyWhileNeeded(t *testing.T) {
	cmd := exec.Command("sh", "-c", "echo ready; read line")
	process, err := proc.Open(testenv.StartProgram(t, cmd).Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	defer process.Close()
	files := newFiles(t)
	space, err := files.NewSpace(process)
	if err != nil {
		t.Fatal(err)
	}
	libc := space.Regions()[slices.IndexFunc(space.Regions(), func(r Region) bool { return strings.Contains(r.Path, "libc.so") })]
	opened, closed := files.Len(), 0
	count := func(*Object) { closed++ }
	if files.Collect([]*Space{space}, nil, nil, count); closed != 0 || opened < 3 {
		t.Fatalf("%d of %d files of a live process were closed", closed, opened)
	}
	if files.Collect(nil, nil, []*aggregate.File{libc.code.model}, count); files.Len() != 1 {
		t.Fatalf("%d files are open, want the one in a stack", files.Len())
	}
	files.Collect(nil, nil, nil, count)
	if _, err := libc.Object.OS().Stat(); closed != opened || len(files.roots) != 0 || !errors.Is(err, os.ErrClosed) {
		t.Errorf("%d of %d files were closed, %d roots are left, and libc gives %v", closed, opened, len(files.roots), err)
	}
}
