package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

// loadDuration is the span of the budget, so that each run includes one whole allowance of uprobes.
const loadDuration = 10 * time.Second

// loadedServer starts a server, and returns its PIDs and a function that loads it and gives requests a second.
type loadedServer func(t *testing.T, libraryPath string) (pids []int, measureThroughput func() float64)

func startLoadedRedis(t *testing.T, libraryPath string) ([]int, func() float64) {
	pid, benchmark := startRedis(t, func(command ...string) *testenv.Program {
		return startProgram(t, append([]string{"env", libraryPath}, command...)...)
	})
	return []int{pid}, func() float64 {
		const requestsPerKind, kindCount = 50000, 4
		start, requestCount := time.Now(), 0
		for ; time.Since(start) < loadDuration; requestCount += requestsPerKind * kindCount {
			testenv.Run(t, "redis-benchmark", benchmark(requestsPerKind)...)
		}
		return float64(requestCount) / time.Since(start).Seconds()
	}
}

func startLoadedNginx(t *testing.T, libraryPath string) ([]int, func() float64) {
	master, address := startNginx(t, libraryPath)
	return append([]int{master.Pid}, childrenOf(t, master.Pid)...), func() float64 {
		report := testenv.Run(t, "wrk", "-t1", "-c32", fmt.Sprint("-d", loadDuration), "http://"+address)
		return number(t, regexp.MustCompile(`Requests/sec: *(\S+)`).FindStringSubmatch(report)[1])
	}
}

// TestThroughput compares saturated servers with and without `allocprof -p PID`, which gets no other flag.
func TestThroughput(t *testing.T) {
	const noBudget, defaults = "-budget none", "defaults"
	heading("Requests a second in the first 10 s after the attach. The client and allocprof share the server's cores.",
		"Server", "Rounds", "Unprofiled", "Kept with default flags", "Kept with `-budget none`")
	var verdicts []func()
	for _, server := range []struct {
		name  string
		start loadedServer
	}{{"Redis", startLoadedRedis}, {"nginx", startLoadedNginx}} {
		t.Run(server.name, func(t *testing.T) {
			libraries := privateLibraries(t, "libc.so.6", "libstdc++.so.6", "libjemalloc.so.2")
			check(t, os.Chmod(filepath.Dir(libraries), 0o755)) // for workers that give up root
			pids, measureThroughput := server.start(t, "LD_LIBRARY_PATH="+libraries)
			measureProfiled := func(flags string) float64 {
				defer attach(t, flags, pids...).stop()
				return measureThroughput()
			}
			results := interleave(rounds(6), []contender{
				{name: unprofiled, measure: measureThroughput},
				{name: defaults, measure: func() float64 { return measureProfiled("") }},
				{name: noBudget, measure: func() float64 { return measureProfiled(noBudget) }},
			})
			getPercentKept := func(name string) estimate {
				ratio := results[name].over(results[unprofiled])
				return estimate{100 * ratio.mean, 100 * ratio.margin}
			}
			row(server.name, fmt.Sprint(len(results[unprofiled])), exactly(results[unprofiled].median()).in(""), getPercentKept(defaults).in("%"), getPercentKept(noBudget).in("%"))
			verdicts = append(verdicts, func() { atLeast(server.name+": throughput kept", getPercentKept(defaults), 93, "%") })
		})
	}
	targets()
	for _, verdict := range verdicts {
		verdict()
	}
}
