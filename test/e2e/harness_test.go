package e2e

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/test/blackbox"
)

const mib = 1 << 20

var scratch string

func TestMain(m *testing.M) {
	// Or allocprof would start programs as a user who cannot read the tests' folders.
	for _, name := range []string{"SUDO_UID", "SUDO_GID", "SUDO_USER"} {
		os.Unsetenv(name)
	}
	os.Unsetenv("DEBUGINFOD_URLS")
	var err error
	if scratch, err = os.MkdirTemp("", "allocprof-e2e"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	os.Chmod(scratch, 0o755)
	os.Setenv("GORACE", raceOptions())
	m.Run()
}

var buildOnce = sync.OnceValues(func() (string, error) {
	if built := os.Getenv("ALLOCPROF"); built != "" {
		return built, nil
	}
	path := filepath.Join(scratch, "allocprof")
	build := exec.Command("go", "build", "-o", path, "../../cmd/allocprof")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return path, nil
})

// allocprof returns the binary under test. It needs root.
func allocprof(t testing.TB) string {
	t.Helper()
	testenv.Root(t)
	path, err := buildOnce()
	if err != nil {
		t.Fatal(err)
	}
	failOnRace(t, "/")
	return path
}

// build compiles a program of testdata against private copies of its libraries.
func build(t testing.TB, source string, flags ...string) string {
	t.Helper()
	return testenv.Build(t, filepath.Join("testdata", source), flags...)
}

// start runs a program of testdata up to its first checkpoint.
func start(t testing.TB, binary string, args ...string) *testenv.Program {
	t.Helper()
	return testenv.StartProgram(t, exec.Command(binary, args...))
}

// exact gives the flags that sample at an interval with no thinning and no budget.
func exact(interval int, more ...string) []string {
	return append([]string{"-interval", strconv.Itoa(interval), "-max-rate", "0", "-budget", "none"}, more...)
}

// outcome is a finished run of allocprof.
type outcome struct {
	stdout, stderr string
	status         int
}

func invoke(t testing.TB, args ...string) outcome {
	t.Helper()
	return finish(t, exec.Command(allocprof(t), args...))
}

func finish(t testing.TB, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	if cmd.Stdout, cmd.Stderr = &stdout, &stderr; cmd.Dir == "" {
		cmd.Dir = t.TempDir()
	}
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// launch runs `allocprof FLAGS -- COMMAND` to its end.
func launch(t testing.TB, flags []string, command ...string) (outcome, samples) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "heap.pb.gz")
	result := invoke(t, slices.Concat(flags, []string{"-o", file, "--"}, command)...)
	if result.status != 0 {
		t.Fatalf("allocprof exited %d\n%s", result.status, result.stderr)
	}
	return result, readProfile(t, file)
}

// session is a running `allocprof -p`.
type session struct {
	*exec.Cmd
	t       testing.TB
	folder  string
	address string
}

// attach returns once allocprof says that it is attached. It listens on loopback.
func attach(t testing.TB, pid int, flags ...string) *session {
	t.Helper()
	cmd := exec.Command(allocprof(t))
	cmd.Dir = t.TempDir()
	return attachWith(t, cmd, pid, flags...)
}

func attachWith(t testing.TB, cmd *exec.Cmd, pid int, flags ...string) *session {
	t.Helper()
	s := &session{Cmd: cmd, t: t, folder: cmd.Dir, address: testenv.FreeAddress(t)}
	log, err := os.Create(filepath.Join(s.folder, "log"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	s.Args = slices.Concat(s.Args, []string{"-p", strconv.Itoa(pid), "-o", "heap.pb.gz", "-listen", s.address}, flags)
	s.Stdout, s.Stderr = log, log
	testenv.Start(t, s.Cmd)
	testenv.Watch(t, s.Cmd, s.log)
	testenv.Eventually(t, "allocprof to attach", func() bool { return strings.Contains(s.log(), "allocprof: attached") })
	return s
}

func (s *session) log() string {
	text, _ := os.ReadFile(filepath.Join(s.folder, "log"))
	return string(text)
}

// freeze returns once all of allocprof's threads have stopped, which may be well after the signal.
func (s *session) freeze() {
	s.t.Helper()
	s.Process.Signal(syscall.SIGSTOP)
	if _, err := syscall.Wait4(s.Process.Pid, nil, syscall.WUNTRACED, nil); err != nil {
		s.t.Fatal(err)
	}
}

// stop presses Ctrl-C, and returns the final profile.
func (s *session) stop() samples {
	s.t.Helper()
	s.Process.Signal(syscall.SIGINT)
	return s.wait()
}

func (s *session) wait() samples {
	s.t.Helper()
	if err := s.Wait(); err != nil {
		s.t.Fatalf("allocprof: %v\n%s", err, s.log())
	}
	return readProfile(s.t, filepath.Join(s.folder, "heap.pb.gz"))
}

var get, metric, series = blackbox.Get, blackbox.Metric, blackbox.Series

// heap returns the profile so far.
func (s *session) heap() samples {
	s.t.Helper()
	return parseProfile(s.t, get(s.t, s.address, "/debug/pprof/heap"))
}

func (s *session) metric(name string, parts ...string) float64 {
	s.t.Helper()
	return metric(s.t, get(s.t, s.address, "/metrics"), name, parts...)
}

type sample struct {
	stack  []string // functions, leaf first
	values map[string]int64
	labels map[string]string
}

type samples []sample

func readProfile(t testing.TB, path string) samples {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return parseProfile(t, data)
}

func parseProfile(t testing.TB, data []byte) (all samples) {
	t.Helper()
	parsed, err := profile.ParseData(data)
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range parsed.Sample {
		one := sample{values: map[string]int64{}, labels: map[string]string{}}
		for _, location := range s.Location {
			for _, line := range location.Line {
				one.stack = append(one.stack, line.Function.Name)
			}
		}
		for i, kind := range parsed.SampleType {
			one.values[kind.Type] = s.Value[i]
		}
		for name, values := range s.Label {
			one.labels[name] = values[0]
		}
		for name, values := range s.NumLabel {
			one.labels[name] = fmt.Sprint(values[0])
		}
		all = append(all, one)
	}
	return all
}

func (all samples) where(keep func(sample) bool) samples {
	return slices.DeleteFunc(slices.Clone(all), func(s sample) bool { return !keep(s) })
}

// under returns the samples whose stack holds the function.
func (all samples) under(function string) samples {
	return all.where(func(s sample) bool { return slices.Contains(s.stack, function) })
}

func (all samples) labelled(name, value string) samples {
	return all.where(func(s sample) bool { return s.labels[name] == value })
}

func (all samples) total(kind string) (sum int64) {
	for _, s := range all {
		value, ok := s.values[kind]
		if !ok {
			panic("the profile has no " + kind)
		}
		sum += value
	}
	return sum
}

// checkTruth compares a profile with the "expect SITE SIZE COUNT LIVE" lines that a program printed.
// Sizes from the interval up must be exact. Below it, each block is sampled with probability
// p = 1 - exp(-size/interval), so the count of samples is binomial; Bernstein's inequality puts
// the chance of leaving the bound below 2·exp(-20).
func checkTruth(t testing.TB, printed string, got samples, interval int) {
	t.Helper()
	sites := 0
	for line := range strings.Lines(printed) {
		var site string
		var size, count, live float64
		if n, _ := fmt.Sscanf(line, "expect %s %g %g %g", &site, &size, &count, &live); n != 4 {
			continue
		}
		sites++
		mine := got.under(site)
		for kind, want := range map[string]float64{"alloc": count, "inuse": live} {
			slack := 0.0
			if p := -math.Expm1(-size / float64(interval)); interval > 1 && size < float64(interval) && want > 0 {
				slack = (20.0/3 + math.Sqrt(400.0/9+40*want*p*(1-p))) / p
			}
			objects, bytes := float64(mine.total(kind+"_objects")), float64(mine.total(kind+"_space"))
			if math.Abs(objects-want) > slack || math.Abs(bytes-want*size) > slack*size {
				t.Errorf("%s: %s is %.0f bytes in %.0f objects, want %.0f in %.0f ± %.0f", site, kind, bytes, objects, want*size, want, slack)
			}
		}
	}
	if sites == 0 {
		t.Fatalf("the program printed no expectation: %q", printed)
	}
}

// checkWhole requires every stack of a block or of an allocator's page to reach its thread's first
// function. Other faults come anywhere, as in a loader that has no unwind tables.
func checkWhole(t testing.TB, got samples) {
	t.Helper()
	if len(got) == 0 {
		t.Error("there is no stack to check")
	}
	for _, s := range got.under("[truncated]") {
		if memory := s.labels["memory"]; memory == "" || memory == "heap" {
			t.Errorf("truncated: %v", s.stack)
		}
	}
}

// privateHost is a blackbox.PrivateHost that has allocprof too.
func privateHost(t testing.TB, script string, binaries ...string) (cmd *exec.Cmd, root string) {
	t.Helper()
	cmd, root = blackbox.PrivateHost(t, script, append(binaries, allocprof(t))...)
	failOnRace(t, root)
	return cmd, root
}
