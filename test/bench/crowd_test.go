package bench

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/test/blackbox"
)

// cpuSeconds is allocprof's, from its threads' scheduler statistics.
func (h *host) cpuSeconds() float64 {
	return number(h.t, h.do(`cat /proc/$profiler/task/*/schedstat | awk '{ns += $1} END {print ns / 1e9}'`))
}

// worstCosts returns, by name, each ended tenant's highest cost over 10 s, in percent of a core.
func (h *host) worstCosts() map[string]series {
	costs := map[string]series{}
	for line := range strings.Lines(h.do("cat /costs")) {
		name, share, _ := strings.Cut(line, " ")
		costs[name] = append(costs[name], 100*number(h.t, share))
	}
	return costs
}

func TestHost(t *testing.T) {
	tenant := testenv.Build(t, "testdata/tenant.c")
	for _, size := range []int{50, 500, 5000} {
		// A slow stop delays every fork on the machine, so it ends the climb.
		if !t.Run(fmt.Sprint(size), func(t *testing.T) { measureHost(t, tenant, size) }) {
			return
		}
	}
}

func measureHost(t *testing.T, tenant string, size int) {
	const hot, sudden = 3, 3
	h := newHost(t, tenant)
	h.startTenants(size-hot-sudden-2, "quiet", "quiet", "")
	h.startTenants(hot, "hot", "hot", "")
	h.startTenants(sudden, "sudden", "sudden", "")
	h.startTenants(1, "excluded", "hot", "")
	h.startTenants(1, "leaky", "leaky", "")
	began := time.Now()
	h.profileAll("-exclude excluded")
	startTime, startCPU := time.Since(began), h.cpuSeconds()
	h.startChurn()

	// allocprof's estimate covers one span, so one scrape a span misses nothing.
	names := []string{"quiet", "hot", "sudden", "leaky", "brief", "excluded"}
	estimates, coverage := map[string]float64{}, map[string]float64{}
	var scrapeMs series
	var steadyFrom time.Time
	var cpuBefore float64
	for span := range rounds(5) {
		time.Sleep(budget.Span)
		start := time.Now()
		page := blackbox.Get(t, h.address, "/metrics")
		scrapeMs = append(scrapeMs, milliseconds(time.Since(start)))
		for _, name := range names {
			label := `comm="` + name + `"`
			if len(blackbox.Series(t, page, "allocprof_target_cost_ratio", label)) == 0 {
				continue
			}
			estimates[name] = max(estimates[name], 100*blackbox.Metric(t, page, "allocprof_target_cost_ratio", label))
			coverage[name] = 100 * blackbox.Metric(t, page, "allocprof_target_coverage_ratio", label)
		}
		if span == 0 {
			steadyFrom, cpuBefore = time.Now(), h.cpuSeconds()
			h.do("kill -USR1 $sudden")
		}
	}
	steady := 100 * (h.cpuSeconds() - cpuBefore) / time.Since(steadyFrom).Seconds()
	last := h.scrape()
	profiled, leaked := last("allocprof_profiled_processes"), last("allocprof_resident_bytes", `comm="leaky"`, `function="leak"`)
	leakyRSS := last("allocprof_process_memory_bytes", `comm="leaky"`, `kind="anon"`)
	peakMiB := number(t, h.do(`awk '/VmHWM/ {print $2 / 1024}' /proc/$profiler/status`))
	began = time.Now()
	h.do("kill $profiler; wait $profiler")
	stopTime := time.Since(began)
	h.stopTenants()

	heading(fmt.Sprintf("`-all` on %d processes, and 5 brief ones a second: %.0f were profiled at the end. Attaching took %.1f s, and %.1f s of CPU.\n"+
		"Costs are the worst over any 10 s, in shares of a core. The excluded process is hot, and shows the method's own error.",
		size, profiled, startTime.Seconds(), startCPU),
		"Kind", "Processes", "Own measure: median", "Highest", "allocprof's highest estimate", "Least coverage")
	costs, highest := h.worstCosts(), 0.0
	for _, name := range names {
		highest = max(highest, slices.Max(costs[name]))
		row(name, fmt.Sprint(len(costs[name])), exactly(costs[name].median()).in("%"), exactly(slices.Max(costs[name])).in("%"),
			exactly(estimates[name]).in("%"), exactly(coverage[name]).in("%"))
	}
	targets()
	atMost("Highest cost to a process", exactly(highest), 2, "%")
	atMost("allocprof's share of a core, with a scrape every 10 s", exactly(steady), 1, "%")
	atMost("Peak RSS", exactly(peakMiB), 150, " MiB")
	atMost("Slowest scrape", exactly(slices.Max(scrapeMs)), 200, " ms")
	atMost("Attaching", exactly(startTime.Seconds()), 5, " s")
	atMost("Stopping", exactly(stopTime.Seconds()), 2, " s")
	atLeast("The busy leaker's RSS that is under `leak`", exactly(100*leaked/leakyRSS), 80, "%")
	if stopTime > 4*time.Second {
		t.Error("stopping is too slow to try a larger host")
	}
	if profiled < float64(size-1) {
		t.Errorf("too few processes were profiled:\n%s", h.do("cat /log"))
	}
}

var hostLibc = flag.String("host-libc", "", "set by TestLinks, when it runs this test binary on its private host")

// TestLinks runs on a private host, since an unfiltered link traps every process that maps the file.
func TestLinks(t *testing.T) {
	if *hostLibc != "" {
		measureLinks(t)
		return
	}
	if !hasSessions(t) {
		testenv.Missing(t, "uprobe sessions, from Linux 6.13")
	}
	self, err := os.Executable()
	check(t, err)
	binary := testenv.Build(t, "testdata/pairs.c")
	printed := newHost(t, binary, self).do("/*.test -allocprof /allocprof -scale %g -test.run TestLinks -host-libc %s 2>&1", *scale, libcOf(binary))
	_, table, _ := strings.Cut(printed, "\n")
	table, passed := strings.CutSuffix(table, "PASS")
	if fmt.Print(table); !passed {
		t.Fail()
	}
}

func measureLinks(t *testing.T) {
	if first, _ := os.Readlink("/proc/1/exe"); first != "/busybox" {
		t.Fatal("this is not a private host")
	}
	heading("One `malloc` and `free` under empty programs, by the links on that libc:", "Links", "ns a pair")
	links, loop := newFloor(t, *hostLibc), startProgram(t, "/pairs")
	measure := func(what string) {
		var ns series
		for range rounds(30) {
			ns = append(ns, timePair(t, loop))
		}
		row(what, ns.mean().in(""))
	}
	measure("none")
	links.attach(0)
	measure("one with no filter, which traps every process")
	links.detach()
	links.attach(loop.Process.Pid)
	for processes := 1; ; processes++ {
		if slices.Contains([]int{1, 2, 50, 500}, processes) {
			measure(fmt.Sprintf("filtered by PID, for %d", processes))
		}
		if processes == 500 {
			links.detach()
			return
		}
		links.attach(startProgram(t, "/pairs").Process.Pid)
	}
}
