package allocprof_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof"
	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/symbolize"
)

func start(t *testing.T) *allocprof.Profiler {
	t.Helper()
	testenv.Root(t)
	p, err := allocprof.Start(allocprof.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

// watchHold attaches to a new process of hold.c, and lets it allocate.
func watchHold(t *testing.T, p *allocprof.Profiler, path string) *testenv.Program {
	t.Helper()
	program := testenv.StartProgram(t, exec.Command(path, "wait"))
	infos, err := p.Watch(t.Context(), program.Process.Pid)
	if err != nil || len(infos) != 1 || infos[0].PID != program.Process.Pid {
		t.Fatalf("Watch gave %+v, %v", infos, err)
	}
	program.Advance("held")
	return program
}

func runHold(t *testing.T, p *allocprof.Profiler, path string) {
	t.Helper()
	if status, err := p.Run(t.Context(), allocprof.Command{Path: path}); err != nil || status.ExitStatus() != 7 {
		t.Fatalf("Run gave status %#x, %v", status, err)
	}
}

// checkHeld compares with what hold.c does. A block of 32 intervals is missed once in e^32.
func checkHeld(t *testing.T, p *allocprof.Profiler, options aggregate.SnapshotOptions) {
	t.Helper()
	var allocated, live float64
	for _, process := range p.Snapshot(options).Processes {
		for _, site := range process.Sites {
			leaf := site.Stack.Frames[0]
			if slices.ContainsFunc(p.Resolve(leaf.File.Key, leaf.Offset), func(l symbolize.Line) bool { return l.Function == "hold_blocks" }) {
				allocated, live = allocated+site.Allocated.Bytes, live+site.Live.Bytes
			}
		}
	}
	if math.Round(allocated) != 1<<30 || math.Round(live) != 1<<29 {
		t.Errorf("hold_blocks allocated %.0f bytes and holds %.0f, want 1 GiB and half that", allocated, live)
	}
}

func TestWatchWithZeroOptions(t *testing.T) {
	p := start(t)
	program := watchHold(t, p, testenv.Build(t, "testdata/hold.c"))
	checkHeld(t, p, aggregate.SnapshotOptions{})

	p.Stop()
	checkHeld(t, p, aggregate.SnapshotOptions{})
	var file bytes.Buffer
	if err := p.WriteProfile(&file, nil); err != nil {
		t.Fatal(err)
	}
	if parsed, err := profile.Parse(&file); err != nil || !strings.Contains(parsed.String(), "hold_blocks") {
		t.Errorf("the pprof lacks hold_blocks: %v", err)
	}
	program.Resume()
	if err := program.Wait(); program.ProcessState.ExitCode() != 7 {
		t.Errorf("after Stop the program ended with %v", err)
	}
}

func TestRunWithZeroOptions(t *testing.T) {
	p := start(t)
	runHold(t, p, testenv.Build(t, "testdata/hold.c"))
	<-p.Ended()
	checkHeld(t, p, aggregate.SnapshotOptions{LiveAtExit: true})
}

func TestBadOptionsAreRefused(t *testing.T) {
	for want, options := range map[string]allocprof.Options{
		"ebpf":     {Hook: "ebpf"},
		"mallok":   {Allocators: []string{"mallok=get"}},
		"colour":   {All: true, Include: []string{"colour=red"}},
		"flavour":  {All: true, Exclude: []string{"flavour=mint"}},
		"interval": {Interval: 1<<30 + 1},
	} {
		p, err := allocprof.Start(options)
		if err == nil {
			p.Close()
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want an error that names %q", options, err, want)
		}
	}
}

func TestBadTargetsAreRefused(t *testing.T) {
	p := start(t)
	if _, err := p.Watch(t.Context(), math.MaxInt32); err == nil {
		t.Error("Watch accepted a PID that no process has")
	}
	if _, _, err := p.WatchAll(t.Context()); err == nil {
		t.Error("WatchAll worked without Options.All")
	}
	if _, err := p.Run(t.Context(), allocprof.Command{}); err == nil {
		t.Error("Run accepted a command without a Path")
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := p.Run(ctx, allocprof.Command{Path: testenv.Build(t, "testdata/hold.c")}); !errors.Is(err, context.Canceled) {
		t.Errorf("Run with an ended context gave %v", err)
	}
}

func TestUseAfterClose(t *testing.T) {
	p, path := start(t), testenv.Build(t, "testdata/hold.c")
	pid := watchHold(t, p, path).Process.Pid
	p.Close()
	p.Close()
	p.Stop()
	p.Sync()
	if _, err := p.Watch(t.Context(), pid); err == nil {
		t.Error("Watch worked")
	}
	if _, _, err := p.Examine(pid); err == nil {
		t.Error("Examine worked")
	}
	if _, err := p.Run(t.Context(), allocprof.Command{Path: path}); err == nil {
		t.Error("Run worked")
	}
	if got := p.Snapshot(aggregate.SnapshotOptions{}).Processes; len(got) != 1 || len(got[0].Sites) == 0 || p.Health().Samples < 64 {
		t.Errorf("the results are gone: %+v", got)
	}
}

func descriptors() (targets []string) {
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

func TestCloseLeaksNothing(t *testing.T) {
	testenv.Root(t)
	path := testenv.Build(t, "testdata/hold.c")
	cycle := func(t *testing.T) {
		p := start(t)
		watchHold(t, p, path)
		checkHeld(t, p, aggregate.SnapshotOptions{})
		runHold(t, p, path)
	}
	t.Run("first", cycle)                            // the runtime opens its poller once
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // or finalizers would hide a leak
	files, goroutines := descriptors(), runtime.NumGoroutine()
	t.Run("second", cycle)
	t.Run("third", cycle)

	// A goroutine that has signalled its end may still be on its way out.
	for deadline := time.Now().Add(10 * time.Second); runtime.NumGoroutine() > goroutines && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	if now := runtime.NumGoroutine(); now > goroutines {
		t.Errorf("%d goroutines became %d", goroutines, now)
		pprof.Lookup("goroutine").WriteTo(t.Output(), 1)
	}
	if now := descriptors(); len(files) == 0 || len(now) > len(files) {
		t.Errorf("the descriptors %q became %q", files, now)
	}
}
