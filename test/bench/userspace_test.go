package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

// flood returns the samples a second that allocprof handled, or 0 if it dropped any, and its CPU µs for each.
func flood(t *testing.T, binary string, offered int) (handled, microseconds float64) {
	// Long enough that the ring could not hide a reader that falls behind.
	seconds, address := rounds(4), testenv.FreeAddress(t)
	s, program := launch(t, []string{"-interval", "4096", "-max-rate", "0", "-listen", address}, binary, fmt.Sprint(offered), fmt.Sprint(seconds))
	defer s.stop()
	before := s.cpu()
	made := number(t, program.Advance("done"))
	time.Sleep(1500 * time.Millisecond) // the sampler reports on itself once a second
	cpu, metric := s.cpu()-before, scrape(t, address)
	samples, drops := metric("allocprof_samples_total"), metric("allocprof_drops_total")
	if truncated := metric("allocprof_truncated_stacks_total"); truncated > 0 {
		t.Errorf("%.0f stacks were truncated", truncated)
	}
	microseconds = cpu.Seconds() * 1e6 / samples
	row(fmt.Sprint(offered), fmt.Sprintf("%.0f", made/float64(seconds)), fmt.Sprintf("%.0f", drops),
		exactly(100*cpu.Seconds()/float64(seconds)).in("%"), exactly(microseconds).in(" µs"))
	if drops > 0 || samples < made {
		return 0, microseconds
	}
	return made / float64(seconds), microseconds
}

func timeAttach(t *testing.T, hook string) (ms float64) {
	round(t, func(t *testing.T) {
		sqlite := startProgram(t, "env", "LD_LIBRARY_PATH="+privateLibraries(t, "libc.so.6"), testenv.Tool(t, "sqlite3"), "-cmd", "select 'ready'")
		ms = milliseconds(attach(t, "-hook "+hook, sqlite.Process.Pid).startTime)
	})
	return ms
}

func timeLaunch(t *testing.T) (ms float64) {
	round(t, func(t *testing.T) {
		s := newSession(t, "--", testenv.Tool(t, "sqlite3"), ":memory:", "select 1")
		s.start(func() { testenv.Start(t, s.Cmd) })
		ms = milliseconds(s.startTime)
		check(t, s.Wait())
	})
	return ms
}

// peakMiB includes the final write. sqlite3 counts too, but is the smaller of the two.
func peakMiB(t *testing.T, runner, hook string) float64 {
	program := startProgram(t, slices.Concat([]string{runner, "env", "LD_LIBRARY_PATH=" + privateLibraries(t, "libc.so.6")},
		quietly, []string{*allocprof, "-hook", hook, "-o", "heap.pb.gz", "--"}, workload(t, "sqlite3", 1))...)
	_, peak := usage(t, program.Advance("done"))
	return peak
}

func TestUserspace(t *testing.T) {
	binary, runner := testenv.Build(t, "testdata/flood.c"), testenv.Build(t, "testdata/runner.c")
	heading("A flood of samples and their frees, from 256 stacks at depth 30, with `-max-rate 0`:",
		"Samples a second asked for", "Made", "Drops", "allocprof's share of a core", "Its CPU a sample")
	_, microseconds := flood(t, binary, 50_000)
	var best float64
	for _, offered := range []int{60_000, 100_000, 1_000_000} {
		handled, _ := flood(t, binary, offered)
		best = max(best, handled)
	}
	ways := []contender{
		{"`-p`, uprobe", func() float64 { return timeAttach(t, "uprobe") }},
		{"`-p`, injected", func() float64 { return timeAttach(t, "inline") }},
		{"`-- sqlite3`", func() float64 { return timeLaunch(t) }},
	}
	times := interleave(rounds(10), ways)
	targets()
	atLeast("Samples a second with no drop", exactly(best), 50_000, "")
	atLeast("Samples for each second of allocprof's CPU", exactly(1e6/microseconds), 50_000, "")
	for _, way := range ways {
		atMost("From exec to attached: "+way.name, times[way.name].mean(), 200, " ms")
	}
	for _, hook := range []string{"uprobe", "inline"} {
		atMost("Peak RSS on sqlite3, "+hook, exactly(peakMiB(t, runner, hook)), 64, " MiB")
	}
}
