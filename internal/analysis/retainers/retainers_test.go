package retainers

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/pprof/profile"
	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/symbolize"
)

func TestUnreachableAgreesWithValgrind(t *testing.T) {
	testenv.Tool(t, "valgrind")
	binary := testenv.Build(t, "testdata/leaks.cc")
	lostLine := regexp.MustCompile(`(?:definitely|indirectly) lost: (\d+) bytes in (\d+) blocks`)
	for _, how := range []string{"nothing", "strings", "trees", "cycles", "large"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			// In low memory, plain numbers would look like pointers to valgrind.
			log := testenv.Run(t, "valgrind", "--log-fd=1", "--undef-value-errors=no", "--aspace-minaddr=0x200000000", binary, how)
			log = strings.ReplaceAll(log, ",", "")
			var want Amount
			lines := lostLine.FindAllStringSubmatch(log, -1)
			for _, line := range lines {
				var lost Amount
				fmt.Sscan(line[1]+" "+line[2], &lost.Bytes, &lost.Objects)
				want.Add(lost)
			}
			result := mustAnalyze(t, start(t, binary, how).Process.Pid, Options{})
			got := result.Root(Unreachable).Retained
			t.Logf("valgrind: %.0f bytes in %.0f blocks; here: %.0f in %.0f", want.Bytes, want.Objects, got.Bytes, got.Objects)
			// Valgrind counts the bytes asked for, which malloc rounds up.
			rounding := 31.0
			if how == "large" {
				rounding = 64 << 10
			}
			if len(lines) != 2 || got.Objects != want.Objects || got.Bytes < want.Bytes || got.Bytes > want.Bytes+rounding*want.Objects {
				t.Errorf("%s\n%s", log, reportOf(result))
			}
		})
	}
}

func pathTo(groups []*Group, name string) []*Group {
	for _, g := range groups {
		if g.Name == name {
			return []*Group{g}
		}
		if below := pathTo(g.Holds, name); below != nil {
			return append([]*Group{g}, below...)
		}
	}
	return nil
}

func TestBlocksAreNamedByType(t *testing.T) {
	for _, flags := range [][]string{nil, {"-fno-rtti"}, {"-s"}} {
		t.Run(strings.Join(flags, ""), func(t *testing.T) {
			t.Parallel()
			result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/leaks.cc", append(flags, "-g0")...), "nothing").Process.Pid, Options{})
			path := pathTo(result.Roots, "shop::Item")
			if len(path) != 4 || path[1].Name != "shop::Order" || path[2].Name != "512-1024 B block" ||
				path[3].Own.Objects != 100 || path[3].Retained.Objects != 200 {
				t.Errorf("want a root, an order, its vector and 100 items with a string each:\n%s", reportOf(result))
			}
		})
	}
}

// The dynamic linker writes nothing into such a file's RTTI, so it is not in the copy.
func TestTypesOfAStrippedProgramWithoutPIE(t *testing.T) {
	result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/leaks.cc", "-s", "-no-pie"), "nothing").Process.Pid, Options{})
	if pathTo(result.Roots, "shop::Item") == nil {
		t.Errorf("no shop::Item:\n%s", reportOf(result))
	}
}

func TestEachStructureIsOneRow(t *testing.T) {
	result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/many.c", "-g0"), "200000", "50000").Process.Pid, Options{})
	want := Amount{Objects: 50000, Bytes: 50000 * 88}
	for _, name := range []string{"g_list", "g_tree", "g_graph"} {
		if rows := result.Root(name).Holds; len(rows) != 1 || rows[0].Name != "88 B block" || rows[0].Own != want || rows[0].Retained != want {
			t.Errorf("%s is not one row of %v:\n%s", name, want, reportOf(result))
		}
	}
	if path := pathTo(result.Root("g_mixed").Holds, mixedChain); path == nil || path[len(path)-1].Own.Objects < 50000-2*chainLength {
		t.Errorf("g_mixed is not one row but for its ends:\n%s", reportOf(result))
	}
}

func TestRSSIsSplit(t *testing.T) {
	result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/sparse.c")).Process.Pid, Options{})
	near := func(got, want uint64) bool { return math.Abs(float64(got)-float64(want)) < 3<<20 }
	if !near(result.HeapRSS().Live, 10<<20) || !near(result.HeapRSS().Free, 30<<20) || !near(result.otherRSS(), 21<<20) {
		t.Errorf("want 10 MiB live, 30 MiB free and 21 MiB other:\n%s", reportOf(result))
	}
}

// inlined resolves any frame to these functions.
type inlined []string

func (functions inlined) Resolve(string, uint64) (lines []symbolize.Line) {
	for _, function := range functions {
		lines = append(lines, symbolize.Line{Function: function})
	}
	return lines
}

// trackList samples every other node of the list of many.c.
func trackList(program *testenv.Program) Options {
	stack := &aggregate.Stack{Frames: []aggregate.Frame{{File: &aggregate.File{Key: "many"}}}}
	var tracked []aggregate.Block
	for i, line := range strings.Fields(program.Advance("listed")) {
		if address, _ := strconv.ParseUint(line, 10, 64); i%2 == 0 {
			tracked = append(tracked, aggregate.Block{Address: address, Size: 88, Probability: 0.5, Stack: stack})
		}
	}
	return Options{
		Tracked: func() []aggregate.Block { return tracked },
		Names:   inlined{"alloc::alloc::alloc", "xmalloc", "new_node", "build", "main"},
	}
}

func TestProfileHasPathsStacksAndEveryByteOnce(t *testing.T) {
	program := start(t, testenv.Build(t, "testdata/many.c"), "4000")
	result := mustAnalyze(t, program.Process.Pid, trackList(program))
	var file bytes.Buffer
	if err := result.WriteProfile(&file); err != nil {
		t.Fatal(err)
	}
	p, err := profile.Parse(&file)
	if err != nil {
		t.Fatal(err)
	}
	var total, labelled Amount
	for _, sample := range p.Sample {
		amount := Amount{Objects: float64(sample.Value[0]), Bytes: float64(sample.Value[1])}
		total.Add(amount)
		root := sample.Location[len(sample.Location)-1].Line[0].Function.Name
		if root == "g_list" && slices.Equal(sample.Label["alloc_stack"], []string{"main;build;new_node;xmalloc;alloc::alloc::alloc"}) {
			labelled.Add(amount)
		}
	}
	if total != result.Total || labelled != (Amount{Objects: 1000, Bytes: 88000}) || !slices.Contains(p.Comments, "allocprof: kind=retainers") {
		t.Errorf("total %v of %v, labelled %v:\n%v", total, result.Total, labelled, p)
	}
	if text := reportOf(result); !strings.Contains(text, "86 KiB allocated at new_node < build < main") {
		t.Errorf("want the stack without its wrappers:\n%s", text)
	}
}

func TestMuslGivesAPartialGraph(t *testing.T) {
	program := start(t, testenv.BuildMusl(t, "testdata/many.c"), "4000")
	options := trackList(program)
	if _, err := tryAnalyze(t, program.Process.Pid, Options{}); err == nil || !strings.Contains(err.Error(), "uses musl") {
		t.Errorf("without samples: got %v", err)
	}
	result := mustAnalyze(t, program.Process.Pid, options)
	if !result.Partial || result.Total != (Amount{Objects: 1000, Bytes: 88000}) || result.Root("g_list").Retained.Objects != 2 ||
		result.Root(HolderUnknown).Retained.Objects < 990 || strings.Contains(reportOf(result), Unreachable) {
		t.Errorf("want the head under g_list, and the rest with no known holder:\n%s", reportOf(result))
	}
}

func TestPauseLimit(t *testing.T) {
	program := start(t, testenv.Build(t, "testdata/sparse.c"))
	namesStep := regexp.MustCompile(`the longest step is \w+ing `)
	// The first is refused outright, and the second once it has run out.
	for _, limit := range []time.Duration{time.Microsecond, 1500 * time.Microsecond} {
		_, err := tryAnalyze(t, program.Process.Pid, Options{MaxPause: limit})
		if !errors.Is(err, ErrPauseLimit) || !namesStep.MatchString(err.Error()) {
			t.Errorf("with %v: got %v", limit, err)
		}
	}
	program.Advance("alive")
}

func TestStopwatchBlamesTheLongestStepNotTheLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var steps stopwatch
		for i, minutes := range []time.Duration{2, 5, 1} {
			steps.begin(strconv.Itoa(i))
			time.Sleep(minutes * time.Minute)
		}
		if got := steps.longest(); got != "1" {
			t.Errorf("got step %q", got)
		}
	})
}

func TestProcessThatIsGone(t *testing.T) {
	cmd := exec.Command("sleep", "100")
	testenv.Start(t, cmd)
	p, err := proc.Open(cmd.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	cmd.Process.Kill()
	cmd.Wait()
	if _, err := Analyze(t.Context(), p, Options{}); !errors.Is(err, proc.ErrGone) {
		t.Errorf("got %v", err)
	}
}

func TestAtExit(t *testing.T) {
	program := start(t, testenv.Build(t, "testdata/holders.c"))
	p, err := proc.Open(program.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	seize := func() error {
		err := errors.Join(unix.PtraceSeize(p.PID), unix.PtraceInterrupt(p.PID))
		unix.Wait4(p.PID, nil, 0, nil)
		for range 3 {
			program.Resume()
		}
		return err
	}
	var result *Result
	traceErr := ptrace.RunToExit(t.Context(), p, seize, func(exiting *ptrace.Thread) {
		result, err = Analyze(t.Context(), p, Options{Exiting: exiting, MaxPause: time.Minute})
	})
	if err = errors.Join(err, traceErr, program.Wait()); err != nil || result == nil {
		t.Fatalf("got %v and %v", result, err)
	}
	// Seven blocks were held by the thread that the exit killed, and 16 were lost by the main thread.
	if lost := result.Root(Unreachable).Retained.Objects; lost < 16 || lost > 19 || result.Root("[ended threads]").Retained.Objects < 7 {
		t.Errorf("report:\n%s", reportOf(result))
	}
}
