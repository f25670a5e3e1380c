package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

func testdata(t *testing.T, name string) string {
	path, err := filepath.Abs(filepath.Join("testdata", name))
	check(t, err)
	return path
}

// workload returns a command that keeps a real program busy for a fraction of a second a repeat.
func workload(t *testing.T, name string, repeats int) []string {
	switch name {
	case "sqlite3":
		return append([]string{testenv.Tool(t, "sqlite3"), ":memory:"}, slices.Repeat([]string{".read '" + testdata(t, "load.sql") + "'"}, repeats)...)
	case "jq":
		return []string{testenv.Tool(t, "jq"), "-n", "--argjson", "repeats", fmt.Sprint(repeats), "-f", testdata(t, "load.jq")}
	case "python3":
		return []string{testenv.Tool(t, "/usr/bin/python3"), testdata(t, "load.py"), fmt.Sprint(repeats)}
	}
	source := filepath.Join(t.TempDir(), "load.ii")
	testenv.Run(t, "g++", "-E", fmt.Sprint("-DREPEATS=", repeats), "-o", source, testdata(t, "load.cc"))
	compiler := strings.TrimSpace(testenv.Run(t, "g++", "-print-prog-name=cc1plus"))
	return []string{compiler, "-quiet", "-O1", "-fpreprocessed", source, "-o", os.DevNull}
}

// runTime leaves out the time to attach: the profiler attaches to a shell, which then execs the command.
func runTime(t *testing.T, way string, command []string) (seconds float64) {
	round(t, func(t *testing.T) {
		libraries := privateLibraries(t, "libc.so.6")
		if way == heaptrack {
			command = underHeaptrack(t, command...)
		}
		shell := startProgram(t, slices.Concat([]string{"env", "LD_LIBRARY_PATH=" + libraries,
			"sh", "-c", `echo ready; read go; exec "$@" >/dev/null 2>&1`, "sh"}, command)...)
		switch way {
		case uprobe:
			defer attach(t, "-hook uprobe", shell.Process.Pid).wait()
		case bpftrace:
			attachBpftrace(t, shell.Process.Pid, filepath.Join(libraries, "libc.so.6"))
		}
		start := time.Now()
		shell.Resume()
		check(t, shell.Wait())
		seconds = time.Since(start).Seconds()
	})
	return seconds
}

func TestPrograms(t *testing.T) {
	ways := []string{unprofiled, uprobe, bpftrace, heaptrack}
	heading("Run time, against the unprofiled program:", append([]string{"Program"}, ways...)...)
	for _, name := range []string{"sqlite3", "jq", "python3"} {
		command := workload(t, name, 1)
		var contenders []contender
		for _, way := range ways {
			contenders = append(contenders, contender{way, func() float64 { return 1000 * runTime(t, way, command) }})
		}
		times := interleave(rounds(5), contenders)
		cells := []string{name, times[unprofiled].mean().in(" ms")}
		for _, way := range ways[1:] {
			cells = append(cells, times[way].over(times[unprofiled]).in("x"))
		}
		row(cells...)
	}
}
