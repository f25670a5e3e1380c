package bench

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/testenv"
)

// starter starts a command that prints "ready".
type starter func(command ...string) *testenv.Program

// job starts a short piece of work. What it returns waits for the end, and gives the CPU seconds.
type job func() (finish func() float64)

// busy starts a program that does a job whenever it is asked.
type busy func(t *testing.T, start starter) job

func repeated(runner string, command []string) busy {
	return func(t *testing.T, start starter) job {
		program := start(append([]string{runner}, command...)...)
		return func() func() float64 {
			program.Resume()
			return func() float64 {
				cpu, _ := usage(t, program.Await("done"))
				return cpu
			}
		}
	}
}

// usage reads what testdata/runner.c prints of one run.
func usage(t *testing.T, printed string) (cpuSeconds, peakMiB float64) {
	var peakKiB float64
	_, err := fmt.Sscan(printed, &cpuSeconds, &peakKiB)
	check(t, err)
	return cpuSeconds, peakKiB / 1024
}

// startRedis returns the PID of a server, and the arguments of a redis-benchmark with so many requests of each kind.
func startRedis(t *testing.T, start starter) (pid int, benchmark func(requests int) []string) {
	folder := t.TempDir()
	socket, pidFile := filepath.Join(folder, "socket"), filepath.Join(folder, "pid")
	start("sh", "-c", `echo $$ >"$0"; echo ready; exec "$@" >/dev/null`, pidFile,
		testenv.Tool(t, "redis-server"), "--port", "0", "--unixsocket", socket, "--save", "", "--dir", folder)
	testenv.Eventually(t, "Redis to listen", func() bool { _, err := os.Stat(socket); return err == nil })
	text, err := os.ReadFile(pidFile)
	check(t, err)
	return int(number(t, string(text))), func(requests int) []string {
		return []string{"-q", "-s", socket, "-n", fmt.Sprint(requests), "-P", "16", "-r", "10000", "-d", "100", "-t", "set,get,lpush,lpop"}
	}
}

func busyRedis(t *testing.T, start starter) job {
	pid, benchmark := startRedis(t, start)
	return func() func() float64 {
		before, load := cpuOf(t, pid), exec.Command("taskset", append([]string{"-c", "0", "redis-benchmark"}, benchmark(30000)...)...)
		testenv.Start(t, load)
		return func() float64 {
			check(t, load.Wait())
			return (cpuOf(t, pid) - before).Seconds()
		}
	}
}

// duet starts a program in two ways, and returns the CPU seconds of each over some jobs. The two
// run at once on one core, so the scheduler interleaves them every few milliseconds: the machine's
// speed drifts by tens of percent from one job to the next, but not between such slices.
func duet(t *testing.T, program busy, ways ...starter) []float64 {
	var jobs []job
	for _, start := range ways {
		jobs = append(jobs, program(t, func(command ...string) *testenv.Program {
			return start(append([]string{"taskset", "-c", fmt.Sprint(runtime.NumCPU() - 1)}, command...)...)
		}))
	}
	seconds := make([]float64, len(jobs))
	for played := range 1 + jobsPerDuet {
		finishes := make([]func() float64, len(jobs))
		for _, i := range rand.Perm(len(jobs)) {
			finishes[i] = jobs[i]()
		}
		for i, finish := range finishes {
			if cpu := finish(); played > 0 { // the first warms up
				seconds[i] += cpu
			}
		}
	}
	return seconds
}

const jobsPerDuet = 4

const reported = "the cost that allocprof reports"

// timeJobs adds a duet of the program with and without each profiler to cpu.
func timeJobs(t *testing.T, program busy, cpu map[string]series) {
	var s *session
	plain := func(command ...string) *testenv.Program { return startProgram(t, command...) }
	ways := map[string]starter{
		unprofiled:   plain,
		preloaded:    launcher(t, &s),
		jemalloc:     func(command ...string) *testenv.Program { return plain(onJemalloc(t, false, command...)...) },
		jemallocProf: func(command ...string) *testenv.Program { return plain(onJemalloc(t, true, command...)...) },
	}
	for _, pair := range [][2]string{{jemalloc, jemallocProf}, {unprofiled, preloaded}} {
		for i, seconds := range duet(t, program, ways[pair[0]], ways[pair[1]]) {
			cpu[pair[i]] = append(cpu[pair[i]], seconds/jobsPerDuet)
		}
	}
	s.stop()
	saved, err := exporter.ReadFile(filepath.Join(s.Dir, "heap.pb.gz"))
	check(t, err)
	cpu[reported] = append(cpu[reported], saved.Health.Cost.Seconds()/(1+jobsPerDuet))
}

func launcher(t *testing.T, s **session) starter {
	return func(command ...string) (program *testenv.Program) {
		*s, program = launch(t, nil, command...)
		return program
	}
}

// ownCPU measures allocprof beside one long run. The start includes the first second, in which it
// reads the program's unwind tables.
func ownCPU(t *testing.T, name string) (steadyPercent estimate, start, write time.Duration) {
	var s *session
	seconds := rounds(6)
	if name == "redis" {
		_, benchmark := startRedis(t, launcher(t, &s))
		testenv.Start(t, exec.Command("redis-benchmark", append(benchmark(30000), "-l")...))
	} else {
		s = newSession(t, append([]string{"-hook", "inline", "--"}, workload(t, name, 40*seconds)...)...)
		s.start(func() { testenv.Start(t, s.Cmd) })
	}
	time.Sleep(1200 * time.Millisecond)
	start = s.cpu()
	var shares series
	for range seconds {
		before := s.cpu()
		time.Sleep(time.Second)
		shares = append(shares, 100*(s.cpu()-before).Seconds())
	}
	if _, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", s.Process.Pid)); err != nil {
		t.Fatal("the program ended before the measurement did")
	}
	return shares.mean(), start, s.stop().finalCPU
}

func TestInline(t *testing.T) {
	runner := testenv.Build(t, "testdata/runner.c")
	heading("The inline hook, preloaded, at the default interval. Redis has jemalloc in all its runs.",
		"Program", "Runs", "CPU a run", "More CPU with allocprof", "By its own report", "More with `prof:true` than with jemalloc",
		"allocprof itself: share of a core", "CPU to start", "CPU to write")
	var verdicts []func()
	for _, name := range []string{"sqlite3", "jq", "python3", "cc1plus", "redis"} {
		t.Run(name, func(t *testing.T) {
			program, cpu := busy(busyRedis), map[string]series{}
			if name != "redis" {
				program = repeated(runner, workload(t, name, 1))
			}
			for range rounds(12) {
				round(t, func(t *testing.T) { timeJobs(t, program, cpu) })
			}
			more, theirs := cpu[preloaded].over(cpu[unprofiled]).percentMore(), cpu[jemallocProf].over(cpu[jemalloc]).percentMore()
			steady, start, write := ownCPU(t, name)
			row(name, fmt.Sprint(jobsPerDuet*len(cpu[preloaded])), exactly(1000*cpu[unprofiled].median()).in(" ms"), more.in("%"),
				exactly(100*cpu[reported].median()/cpu[unprofiled].median()).in("%"), theirs.in("%"), steady.in("%"),
				exactly(milliseconds(start)).in(" ms"), exactly(milliseconds(write)).in(" ms"))
			verdicts = append(verdicts, func() {
				limit := 1.0
				if name == "python3" { // with its frames
					limit = 1.3
				}
				atMost(name+": more CPU", more, limit, "%")
				atMost(name+": more CPU, less what `prof:true` adds", more.minus(theirs), 0, "%")
				atMost(name+": allocprof's share of a core", steady, 1, "%")
			})
		})
	}
	targets()
	for _, verdict := range verdicts {
		verdict()
	}
}

// TestInlineBesideMemray includes each profiler's start, and leaves out memray's native frames.
func TestInlineBesideMemray(t *testing.T) {
	python, runner, script := memrayPython(t), testenv.Build(t, "testdata/runner.c"), testdata(t, "load.py")
	var plain, ours, theirs series
	for range rounds(6) {
		round(t, func(t *testing.T) {
			var s *session
			unprofiled := func(command ...string) *testenv.Program { return startProgram(t, command...) }
			underMemray := func(command ...string) *testenv.Program {
				at := slices.Index(command, script)
				return unprofiled(slices.Insert(command, at, "-m", "memray", "run", "-qfo", filepath.Join(t.TempDir(), "memray.bin"))...)
			}
			seconds := duet(t, repeated(runner, []string{python, script, "3"}), unprofiled, launcher(t, &s), underMemray)
			plain, ours, theirs = append(plain, seconds[0]), append(ours, seconds[1]), append(theirs, seconds[2])
			s.stop()
		})
	}
	heading("python3, of the build that has memray:", "More CPU with allocprof", "More with memray")
	row(ours.over(plain).percentMore().in("%"), theirs.over(plain).percentMore().in("%"))
}
