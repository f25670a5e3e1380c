package bench

import (
	"fmt"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/allocprof/allocprof/internal/testenv"
)

const (
	bystander = "another process is profiled"
	paged     = "profiled"
)

// faultCosts returns the nanoseconds of a fault. While pages are sampled, every process on the host pays a little.
func faultCosts(t *testing.T) map[string]series {
	binary := testenv.Build(t, "testdata/faults.c")
	loop, other := startProgram(t, binary), startProgram(t, binary)
	best := func() float64 {
		var ns series
		for range 9 {
			ns = append(ns, number(t, loop.Advance("done")))
		}
		return ns.median()
	}
	under := func(program *testenv.Program) func() float64 {
		return func() float64 {
			defer attach(t, "-hook none", program.Process.Pid).stop()
			other.Advance("done")
			return best()
		}
	}
	return interleave(rounds(30), []contender{{unprofiled, best}, {bystander, under(other)}, {paged, under(loop)}})
}

func faultsOf(t *testing.T, pid int) float64 {
	process, err := procfs.NewProc(pid)
	check(t, err)
	stat, err := process.Stat()
	check(t, err)
	return float64(stat.MinFlt + stat.CMinFlt)
}

func TestPages(t *testing.T) {
	costs := faultCosts(t)
	heading("Pages alone, in a loop that only faults:", "The process is", "ns a fault", "ns added", "More CPU")
	row(unprofiled, costs[unprofiled].mean().in(""), "", "")
	for _, way := range []string{bystander, paged} {
		row(way, costs[way].mean().in(""), costs[way].minus(costs[unprofiled]).in(""), costs[way].over(costs[unprofiled]).percentMore().in("%"))
	}
	hostWide := costs[bystander].minus(costs[unprofiled]).mean / 1e9

	runner := testenv.Build(t, "testdata/runner.c")
	heading("Pages alone, on busy programs. The unprofiled one pays what any process does, which is worked out from its faults and added.",
		"Program", "Faults a CPU second", "More CPU than the unprofiled one", "In all")
	var verdicts []func()
	for _, name := range []string{"sqlite3", "jq", "python3", "cc1plus", "redis"} {
		t.Run(name, func(t *testing.T) {
			program := busy(busyRedis)
			if name != "redis" {
				program = repeated(runner, workload(t, name, 1))
			}
			var without, with, faultRate series
			for range rounds(12) {
				round(t, func(t *testing.T) {
					var s *session
					var plain *testenv.Program
					seconds := duet(t, program, func(command ...string) *testenv.Program {
						plain = startProgram(t, command...)
						return plain
					}, func(command ...string) *testenv.Program {
						profiled := startProgram(t, command...)
						s = attach(t, "-hook none", profiled.Process.Pid)
						return profiled
					})
					without, with = append(without, seconds[0]), append(with, seconds[1])
					faultRate = append(faultRate, faultsOf(t, plain.Process.Pid)*jobsPerDuet/(1+jobsPerDuet)/seconds[0])
					s.stop()
				})
			}
			more := with.over(without).percentMore()
			all := estimate{more.mean + 100*hostWide*faultRate.median(), more.margin}
			row(name, fmt.Sprintf("%.0f", faultRate.median()), more.in("%"), all.in("%"))
			verdicts = append(verdicts, func() { atMost(name+": more CPU", all, 0.3, "%") })
		})
	}
	targets()
	for _, verdict := range verdicts {
		verdict()
	}
}
