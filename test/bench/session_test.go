package bench

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/pprof/profile"
	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

const attached = "allocprof: attached"

// session is a running allocprof.
type session struct {
	*exec.Cmd
	t *testing.T
	// announcement is the line that says "attached", which took startTime and startCPU to come.
	announcement        string
	startTime, startCPU time.Duration
	// rest gets what it writes to standard error after that line.
	rest <-chan string
}

func newSession(t *testing.T, args ...string) *session {
	s := &session{t: t, Cmd: exec.Command(*allocprof, append([]string{"-o", "heap.pb.gz"}, args...)...)}
	s.Dir = t.TempDir()
	return s
}

// attach profiles running processes.
func attach(t *testing.T, flags string, pids ...int) *session {
	var list []string
	for _, pid := range pids {
		list = append(list, strconv.Itoa(pid))
	}
	s := newSession(t, append(strings.Fields(flags), "-p", strings.Join(list, ","))...)
	s.start(func() { testenv.Start(t, s.Cmd) })
	return s
}

// launch runs a program that prints "ready" under allocprof, which must preload the inline hook.
func launch(t *testing.T, flags []string, command ...string) (s *session, program *testenv.Program) {
	s = newSession(t, slices.Concat([]string{"-hook", "inline"}, flags, []string{"--"}, command)...)
	s.start(func() { program = testenv.StartProgram(t, s.Cmd) })
	return s, program
}

func (s *session) start(begin func()) {
	began := time.Now()
	s.announcement, s.rest = startUntil(s.t, &s.Stderr, begin, attached)
	s.startTime, s.startCPU = time.Since(began), s.cpu()
}

// startUntil calls begin, which starts a command, and returns once that writes a line with word to stream.
func startUntil(t *testing.T, stream *io.Writer, begin func(), word string) (line string, rest <-chan string) {
	t.Helper()
	from, to, err := os.Pipe()
	check(t, err)
	*stream = to
	begin()
	to.Close()
	lines, before := bufio.NewReader(from), ""
	for !strings.Contains(line, word) {
		before += line
		if line, err = lines.ReadString('\n'); err != nil {
			t.Fatalf("it ended before %q:\n%s", word, before)
		}
	}
	after := make(chan string, 1)
	go func() {
		defer from.Close()
		text, _ := io.ReadAll(lines)
		after <- before + string(text)
	}()
	return line, after
}

func (s *session) cpu() time.Duration { return cpuOf(s.t, s.Process.Pid) }

// cpuOf reads a process's CPU clock, to the nanosecond. That of a zombie can still be read.
func cpuOf(t *testing.T, pid int) time.Duration {
	const scheduledTime = 2 // CPUCLOCK_SCHED
	var used unix.Timespec
	check(t, unix.ClockGettime(int32(^pid<<3|scheduledTime), &used))
	return time.Duration(used.Nano())
}

// result is what a session left.
type result struct {
	*profile.Profile
	// finalCPU is what allocprof used from the signal on.
	finalCPU time.Duration
	messages string
}

// stop ends allocprof, and its command if it has one.
func (s *session) stop() result {
	before := s.cpu()
	s.Process.Signal(syscall.SIGTERM)
	r := s.wait()
	r.finalCPU -= before
	return r
}

// wait fails if nothing was sampled, since a profiler that does nothing is cheap.
func (s *session) wait() (r result) {
	var exit unix.Siginfo
	for unix.Waitid(unix.P_PID, s.Process.Pid, &exit, unix.WEXITED|unix.WNOWAIT, nil) == unix.EINTR {
	}
	r.finalCPU = s.cpu()
	err := s.Wait()
	if r.messages = <-s.rest; err != nil {
		s.t.Fatalf("allocprof: %v\n%s", err, r.messages)
	}
	data, err := os.ReadFile(filepath.Join(s.Dir, "heap.pb.gz"))
	check(s.t, err)
	r.Profile, err = profile.ParseData(data)
	check(s.t, err)
	measure := "alloc_space"
	if strings.Contains(s.announcement, "pages only") {
		measure = "resident_space"
	}
	if testheap.Total(r.Profile, measure, "") == 0 {
		s.t.Fatalf("nothing was sampled:\n%s%s", s.announcement, r.messages)
	}
	return r
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
