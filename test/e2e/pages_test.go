package e2e

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/allocprof/allocprof/internal/testenv"
)

const resident = "resident_space"

// kernelsCount is RssAnon plus RssShmem.
func kernelsCount(t *testing.T, pid int) int64 {
	t.Helper()
	process, err := procfs.NewProc(pid)
	if err != nil {
		t.Fatal(err)
	}
	status, err := process.NewStatus()
	if err != nil {
		t.Fatal(err)
	}
	return int64(status.RssAnon + status.RssShmem)
}

// pageSlack bounds the error of pages that each stand for weight bytes, by Bernstein's inequality, at
// a chance of 2·exp(-20). One page of each stratum varies less than independent draws would.
func pageSlack(bytes, weight float64) float64 {
	return weight * (20.0/3 + math.Sqrt(400.0/9+40*bytes/weight))
}

// checkResident compares a profile with the "resident SITE KIND BYTES" lines that a program printed.
func checkResident(t *testing.T, printed string, got samples, weight float64) {
	t.Helper()
	sites := 0
	for line := range strings.Lines(printed) {
		var site, kind string
		var want float64
		if n, _ := fmt.Sscanf(line, "resident %s %s %g", &site, &kind, &want); n != 3 {
			continue
		}
		sites++
		all, ofKind := got.under(site).total(resident), got.under(site).labelled("memory", kind).total(resident)
		if slack := pageSlack(want, weight); math.Abs(float64(all)-want) > slack || math.Abs(float64(ofKind)-want) > slack {
			t.Errorf("%s has %d resident bytes, %d of them %s; want %.0f ± %.0f", site, all, ofKind, kind, want, slack)
		}
	}
	if sites == 0 {
		t.Fatalf("the program printed no expectation: %q", printed)
	}
}

type accountLine struct {
	Key           string
	Bytes, Change float64
	Inner         bool
}

type viewedFile struct {
	Account struct {
		Total accountLine
		Parts []accountLine
		Cause string
	}
	Stacks []struct {
		Function string
		Suspect  *struct{}
	}
}

func parseView(t *testing.T, text []byte) (view viewedFile) {
	t.Helper()
	if err := json.Unmarshal(text, &view); err != nil {
		t.Fatal(err, string(text))
	}
	return view
}

func TestEveryWayIntoAndOutOfRSS(t *testing.T) {
	const interval = 64 << 10
	program := start(t, build(t, "resident.c"), "ways")
	s := attach(t, program.Process.Pid, exact(interval, "-hook", "none")...)
	printed := program.Advance("done")
	want := kernelsCount(t, program.Process.Pid)
	served, metrics := parseProfile(t, get(t, s.address, "/debug/pprof/resident")), get(t, s.address, "/metrics")
	got := s.stop()
	checkResident(t, printed, got, interval)
	checkResident(t, printed, served, interval)
	if written := got.under("written"); written.under("_start").total(resident) != written.total(resident) {
		t.Errorf("a stack is not whole: %v", written)
	}

	// Each row is rounded, and before Linux 6.16 the kernel's own count lags.
	view := parseView(t, []byte(invoke(t, "view", "-format", "json", filepath.Join(s.folder, "heap.pb.gz")).stdout))
	var parts, files float64
	for _, part := range view.Account.Parts {
		if parts += part.Bytes; part.Key == "files" {
			files = part.Bytes
		}
	}
	for name, total := range map[string]float64{
		"the file": float64(got.total(resident)), "the route": float64(served.total(resident)),
		"the stacks' series":  metric(t, metrics, "allocprof_resident_bytes"),
		"the kernel's series": metric(t, metrics, "allocprof_process_memory_bytes", `kind="anon"`) + metric(t, metrics, "allocprof_process_memory_bytes", `kind="shared"`),
		"the account":         view.Account.Total.Bytes - files, "its parts": parts - files,
	} {
		if math.Abs(total-float64(want)) > mib {
			t.Errorf("%s has %.0f resident bytes, and the kernel %d", name, total, want)
		}
	}
	// Before Linux 6.2 each thread holds back its first 64 faults from the count: all 4 MiB of the stacks.
	if before := got.under("[before attach]").total(resident); before < 26*mib || before > 34*mib {
		t.Errorf("%d bytes are from before the attach, want 32 MiB", before)
	}
	if len(series(t, metrics, "allocprof_inuse_bytes")) > 0 || !strings.Contains(s.log(), s.address+"\nMemory of resident") {
		t.Errorf("with no hook there must be no live bytes, and the account comes first:\n%s", s.log())
	}
}

func TestPagesThatProcessesShareCountOnce(t *testing.T) {
	const interval = 64 << 10
	program := start(t, build(t, "resident.c"), "family")
	s := attach(t, program.Process.Pid, exact(interval, "-hook", "none")...)
	program.Advance("done")
	got := s.stop()
	checkResident(t, "resident written anon 33554432\nresident changed anon 16777216\n", got, interval)
	if shared := float64(got.under("shared").total(resident) + got.under("only_read").total(resident)); math.Abs(shared-32*mib) > mib {
		t.Errorf("%.0f bytes are shared in all, want 32 MiB", shared)
	}
	// What was there before, what was written, the shared mapping, and the child's copies. In a guest, files are shared memory.
	if all := float64(got.total(resident)); math.Abs(all-(32+32+32+16)*mib) > 3*mib {
		t.Errorf("%.0f bytes are resident in all, want 112 MiB", all)
	}
}

func TestPagesThatOnlyAChildStillHasCount(t *testing.T) {
	program := start(t, build(t, "resident.c"), "handoff")
	s := attach(t, program.Process.Pid, "-hook", "none")
	program.Advance("done")
	// The child's copy of what was written, and what both have from before.
	if all := float64(s.stop().total(resident)); math.Abs(all-64*mib) > 2*mib {
		t.Errorf("%.0f bytes are resident in all, want 64 MiB:\n%s", all, s.log())
	}
}

func TestFailedCallOnTerabytesAddsNoPages(t *testing.T) {
	const interval = 64 << 10
	program := start(t, build(t, "resident.c"), "overask")
	s := attach(t, program.Process.Pid, exact(interval, "-hook", "none")...)
	program.Advance("done")
	checkResident(t, "resident written anon 33554432\n", s.stop(), interval)
	s.logged("drops      none")
}

func TestStormOfFaultsIsThinnedWithoutBias(t *testing.T) {
	program := start(t, build(t, "resident.c"), "storm")
	s := attach(t, program.Process.Pid, "-hook", "none", "-interval", "16KiB", "-max-rate", "1000")
	printed := program.Advance("done")
	testenv.Eventually(t, "thinning", func() bool { return s.metric("allocprof_thinned_page_samples_total") > 0 })
	var view struct {
		Stacks []struct {
			Function string
			Resident struct{ Bytes, Margin float64 }
		}
	}
	if err := json.Unmarshal(get(t, s.address, "/api/profile?measure=resident"), &view); err != nil {
		t.Fatal(err)
	}
	var bytes, variance float64
	for _, stack := range view.Stacks {
		if stack.Function == "storm" {
			bytes, variance = bytes+stack.Resident.Bytes, variance+math.Pow(stack.Resident.Margin/1.96, 2)
		}
	}
	// The kernel's count caps the estimate, so this finds a bias downwards: six deviations of it.
	if !strings.Contains(printed, "134217728") || math.Abs(bytes-128*mib) > 6*math.Sqrt(variance) || bytes == 0 {
		t.Errorf("the storm holds %.0f ± %.0f bytes, want 128 MiB", bytes, 1.96*math.Sqrt(variance))
	}
}

func TestAccountNamesTheCause(t *testing.T) {
	binary := build(t, "resident.c")
	for mode, want := range map[string]string{"holes": "likely fragmentation", "threads": "likely threads, of which it has 256 more", "ways": "likely a mapping", "rewrite": "in live blocks"} {
		t.Run(mode, func(t *testing.T) {
			program := start(t, binary, mode)
			s := attach(t, program.Process.Pid, "-hook", "inline")
			program.Advance("done")
			if cause := parseView(t, get(t, s.address, "/api/profile")).Account.Cause; !strings.Contains(cause, want) {
				t.Errorf("the cause is %q, want %q", cause, want)
			}
			if s.stop(); !strings.Contains(strings.ReplaceAll(s.log(), "\n", " "), want) {
				t.Errorf("the summary lacks %q:\n%s", want, s.log())
			}
		})
	}
}

func TestGrowingPagesAreASuspectAndAFullCacheIsNot(t *testing.T) {
	binary := build(t, "resident.c")
	cache, dripping := start(t, binary, "turnover"), start(t, binary, "drip")
	ofCache, ofDrip := attach(t, cache.Process.Pid), attach(t, dripping.Process.Pid)
	cache.Resume()
	dripping.Resume()
	before := filepath.Join(t.TempDir(), "before")
	os.WriteFile(before, get(t, ofDrip.address, "/snapshot"), 0o644)
	testenv.Eventually(t, "the drip to be a suspect", func() bool {
		suspects := parseView(t, get(t, ofDrip.address, "/api/suspects")).Stacks
		return len(suspects) == 1 && suspects[0].Function == "drip"
	})
	if suspects := parseView(t, get(t, ofCache.address, "/api/suspects")).Stacks; len(suspects) > 0 || ofCache.heap().under("cache_put").total("inuse_space") < 10*mib {
		t.Errorf("the cache's blocks must be live, and no suspect: %+v", suspects)
	}

	after := filepath.Join(t.TempDir(), "after")
	os.WriteFile(after, get(t, ofDrip.address, "/snapshot"), 0o644)
	var diff struct {
		Stacks []struct {
			Functions []string
			Change    int `json:"change_bytes"`
		}
	}
	result := invoke(t, "diff", "-json", "-measure", "resident", before, after)
	if json.Unmarshal([]byte(result.stdout), &diff); len(diff.Stacks) == 0 || !strings.Contains(fmt.Sprint(diff.Stacks[0].Functions), "drip") || diff.Stacks[0].Change < 8*mib {
		t.Errorf("the diff of two snapshots does not begin with the drip: %+v", result)
	}
}

func TestProgramWithNoAllocatorHasItsPages(t *testing.T) {
	stripped := build(t, "resident.c", "-static", "-s")
	result, got := launch(t, nil, stripped, "threads")
	if stacks := got.labelled("memory", "stack").total(resident); float64(stacks) < 16*mib-pageSlack(16*mib, 512<<10)/2 ||
		!strings.Contains(result.stderr, "has only its pages sampled: no allocator found") {
		t.Errorf("%d bytes of stacks, want 16 MiB and a warning:\n%s", stacks, result.stderr)
	}
	result = invoke(t, "-resident=false", "--", stripped, "threads")
	if result.status == 0 || !strings.Contains(result.stderr, "no allocator found") {
		t.Errorf("with no pages either, it must be refused: %+v", result)
	}
}

func TestResidentFalseLeavesPagesOut(t *testing.T) {
	result, got := launch(t, []string{"-resident=false"}, build(t, "resident.c"), "holes")
	if got.total(resident) != 0 || got.under("cache_put").total("alloc_space") == 0 || strings.Contains(result.stderr, "Memory of") {
		t.Errorf("want allocations alone: %v\n%s", got, result.stderr)
	}
}

// limitedCgroup returns the file into which a process writes its PID, to have so much memory at most.
func limitedCgroup(t *testing.T, bytes int) (procs string) {
	own := map[string]string{}
	for line := range strings.Lines(textOf(t, "/proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		own[fields[1]] = fields[2]
	}
	// Within the test's own limits: below its cgroup in version 1, and beside it in version 2.
	for _, kind := range [][]string{
		{"/sys/fs/cgroup/memory" + own["memory"], "memory.limit_in_bytes", "memory.swappiness"},
		{"/sys/fs/cgroup" + filepath.Dir(own[""]), "memory.max", "memory.swap.max"},
	} {
		folder, err := os.MkdirTemp(kind[0], "allocprof-test")
		if err != nil {
			continue
		}
		t.Cleanup(func() { os.Remove(folder) })
		if _, err := os.Stat(filepath.Join(folder, kind[1])); err == nil {
			os.WriteFile(filepath.Join(folder, kind[1]), []byte(strconv.Itoa(bytes)), 0)
			os.WriteFile(filepath.Join(folder, kind[2]), []byte("0"), 0)
			return filepath.Join(folder, "cgroup.procs")
		}
	}
	testenv.Missing(t, "a memory cgroup")
	return ""
}

func TestPostmortemHasThePagesThatKilledIt(t *testing.T) {
	allocprof(t)
	cmd := exec.Command("sh", "-c", `echo $$ >"$0" && exec "$@"`, limitedCgroup(t, 160*mib), build(t, "resident.c"), "drip", "0")
	program, folder := testenv.StartProgram(t, cmd), t.TempDir()
	s := attach(t, program.Process.Pid, "-postmortems", folder)
	program.Resume()
	program.Wait()
	s.wait()
	files, _ := filepath.Glob(filepath.Join(folder, "*oom*"))
	if len(files) != 1 {
		t.Fatalf("the postmortems are %v\n%s", files, s.log())
	}
	if held := readProfile(t, files[0]).under("drip").total(resident); held < 115*mib || held > 130*mib {
		t.Errorf("the drip held %d bytes at its death, want nearly all of the 128 MiB that it had room for", held)
	}
}

func TestHostGivesPagesToAllAndUprobesToThoseThatGrow(t *testing.T) {
	_, got, metrics := runHost(t, "cp resident idle; for i in $(seq 70); do sleep 600 | idle none >/dev/null & done\n", "", `
		yes | resident drip >/dev/null &
		shows 'resident_bytes{comm="resident".*drip'
		shows 'profiled_processes.*hook="uprobe"} 1$'`, build(t, "resident.c"))
	if got.labelled("comm", "resident").under("drip").total(resident) == 0 || got.labelled("comm", "idle").total(resident) < 70*mib {
		t.Errorf("the newcomer or the idle ones lack their pages: %v", got)
	}
	if pagesOnly := metric(t, metrics, "allocprof_profiled_processes", `hook="none"`); pagesOnly < 140 {
		t.Errorf("only %v processes have pages alone", pagesOnly)
	}
}
