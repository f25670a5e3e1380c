package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// hostScript starts allocprof -all, and defines `shows PATTERN`, which waits for a line of /metrics,
// `ask PID...`, which waits for service.c to tell of its malloc, and `finish`, which keeps the
// metrics and stops allocprof.
func hostScript(address, flags string) string {
	return `
		allocprof -all -o /heap.pb.gz -listen ` + address + ` ` + flags + ` >/log 2>&1 & profiler=$!
		scrape() { wget -q -Y off -O /metrics http://` + address + `/metrics 2>/dev/null; }
		await() { for i in $(seq 900); do "$@" 2>/dev/null && return; kill -0 $profiler || break; sleep 0.1; done; echo "gave up on: $*"; exit 1; }
		has() { scrape && grep -q "$1" /metrics; }
		shows() { await has "$1"; }
		ask() { for pid; do kill -USR1 $pid || exit; await rm answered; done; }
		finish() { scrape && kill $profiler && wait $profiler; }
	`
}

// runHost returns what a script printed, with the final profile and metrics of its allocprof.
func runHost(t *testing.T, before, flags, script string, binaries ...string) (printed string, got samples, metrics []byte) {
	t.Helper()
	cmd, root := privateHost(t, before+hostScript(testenv.FreeAddress(t), flags)+script+"\nfinish", binaries...)
	result := finish(t, cmd)
	if result.status != 0 {
		log, _ := os.ReadFile(filepath.Join(root, "log"))
		t.Fatalf("the host gave %+v\n%s", result, log)
	}
	metrics = []byte(textOf(t, filepath.Join(root, "metrics")))
	return result.stdout, readProfile(t, filepath.Join(root, "heap.pb.gz")), metrics
}

func TestHostFindsProcessesAndFilters(t *testing.T) {
	printed, got, metrics := runHost(t, "for name in early late left-out; do cp service $name; done; early quiet &\n", "-exclude 'left-*'", `
		shows 'inuse_bytes{comm="early".*drip'
		left-out quiet & out=$!
		late quiet & late=$!
		shows 'inuse_bytes{comm="late".*drip'
		shows 'comm="left-out".*excluded'
		ask $out $late`, build(t, "service.c"))
	for comm, seen := range map[string]bool{"early": true, "late": true, "left-out": false} {
		if live := got.labelled("comm", comm).under("drip").total("inuse_space"); live > 0 != seen {
			t.Errorf("%s has %d live bytes", comm, live)
		}
	}
	if !strings.Contains(printed, "left-out is untouched") || !strings.Contains(printed, "late is probed") {
		t.Errorf("only the excluded process should be free of breakpoints:\n%s", printed)
	}
	if metric(t, metrics, "allocprof_profiled_processes", `hook="none"`) == 0 || len(got.labelled("comm", "left-out")) > 0 {
		t.Errorf("busybox must have its pages sampled, and the excluded process not:\n%s", metrics)
	}
}

func TestHostFiltersAgainAfterARename(t *testing.T) {
	_, got, _ := runHost(t, "", "-include renamed", `service quiet & pid=$!
		shows 'comm="service".*excluded'
		kill -USR2 $pid
		shows 'inuse_bytes{comm="renamed".*drip'`, build(t, "service.c"))
	if got.labelled("comm", "renamed").total("inuse_space") == 0 {
		t.Errorf("no live bytes under the new name: %v", got)
	}
}

func TestHostTakesBreakpointsFromAnExcludedChild(t *testing.T) {
	printed, _, _ := runHost(t, "service parent &\n", "-exclude shy", `
		shows 'comm="shy".*excluded'
		shows '_table_used{table="hooked_processes"} 1$'
		ask $(pidof shy service)`, build(t, "service.c"))
	if !strings.Contains(printed, "shy is untouched") || !strings.Contains(printed, "service is probed") {
		t.Errorf("only the parent should have breakpoints:\n%s", printed)
	}
}

func TestHostWatchesAHotProcessInWindows(t *testing.T) {
	_, got, metrics := runHost(t, "", "", `service hot &
		shows 'alloc_bytes_total{.*coverage="partial".*spin'
		shows 'coverage_ratio{comm="service".*} \(0\.[0-3]\|.*e-\)' # it starts near 1, until the cut-off`, build(t, "service.c"))
	if hot := got.under("spin"); hot.total("inuse_space") != 0 || len(hot.labelled("coverage", "partial")) == 0 {
		t.Errorf("want partial samples without live bytes, got %v", hot)
	}
	if coverage := metric(t, metrics, "allocprof_target_coverage_ratio", `comm="service"`); coverage <= 0 || coverage > 0.5 {
		t.Errorf("the coverage is %v", coverage)
	}
}

func TestHostInjectsOnlyAHotProcessThatGrows(t *testing.T) {
	printed, _, metrics := runHost(t, "cp service calm; cp service steady\n", "-hook inline", `calm quiet & calm=$!; steady hot & steady=$!; service leaking &
		shows 'profiled_processes.*hook="inline"'
		shows 'inuse_bytes{comm="service".*drip'
		shows 'alloc_bytes_total{comm="steady".*coverage="partial"'
		cat /proc/$calm/maps /proc/$steady/maps | grep -c memfd || :`, build(t, "service.c"))
	if printed != "0\n" || metric(t, metrics, "allocprof_profiled_processes", `hook="inline"`) != 1 {
		t.Errorf("the calm and the steady process have %q injected mappings, and the metrics are\n%s", printed, metrics)
	}
}

func TestHostSurvivesPIDReuse(t *testing.T) {
	printed, got, _ := runHost(t, "cp service old; cp service new\n", "", `old quiet & pid=$!; echo $pid
		shows 'inuse_bytes{comm="old".*drip'
		kill $pid; wait $pid
		reuse_pid $pid /new quiet &
		shows 'inuse_bytes{comm="new".*drip'`, build(t, "service.c"), build(t, "reuse_pid.c"))
	for _, comm := range []string{"old", "new"} {
		if got.labelled("pid", strings.TrimSpace(printed)).labelled("comm", comm).total("alloc_space") == 0 {
			t.Errorf("no sample of %s as process %s: %v", comm, printed, got)
		}
	}
}
