package engine

import (
	"log/slog"
	"os/exec"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/uprobe"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/loader"
	"github.com/allocprof/allocprof/symbolize"
)

func TestBlocksFromBeforeALostExecAreNoLeak(t *testing.T) {
	testenv.Root(t)
	const block = 1 << 20
	program := testenv.StartProgram(t, exec.Command(testenv.Build(t, "testdata/reborn.c")))
	symbols := symbolize.New(symbolize.Options{})
	defer symbols.Close()
	p, err := Start(Config{
		Loader: loader.Config{Interval: block, RingBytes: 64 << 10}, Symbols: symbols, Log: slog.New(slog.DiscardHandler),
		Hooks: func(env hook.Env) (hook.Set, error) {
			kernel, err := uprobe.NewKernel(env, 0)
			return hook.Set{Allowed: []hook.Hook{kernel.Functions()}}, err
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	if _, err := p.Watch(t.Context(), []int{program.Process.Pid}); err != nil {
		t.Fatal(err)
	}
	live := func() (bytes float64) {
		for _, process := range p.Snapshot(aggregate.SnapshotOptions{}).Processes {
			for _, site := range process.Sites {
				bytes += site.Live.Bytes
			}
		}
		return bytes
	}
	if program.Advance("holding"); live() != block {
		t.Fatalf("%v bytes are live before the exec", live())
	}

	func() {
		p.loop.mu.Lock() // which stalls the reader at its next wake-up
		defer p.loop.mu.Unlock()
		p.sampler.Wake()
		time.Sleep(100 * time.Millisecond)
		program.Advance("reborn")
	}()
	testenv.Eventually(t, "the old block to go", func() bool { return live() == 0 })
	p.loop.do(func() {
		if p.processes[program.Process.Pid].execs > 0 {
			t.Error("the exec was heard of, so this test saw nothing")
		}
	})
}
