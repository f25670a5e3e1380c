package ptrace

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

const tracedVariable = "TRACED_PID"

// traced returns the process to trace, if this is the copy of the test that startTracer runs.
func traced(t *testing.T) *proc.Process {
	pid, err := strconv.Atoi(os.Getenv(tracedVariable))
	if err != nil {
		return nil
	}
	for _, stop := range []unix.Signal{unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU} {
		sigaction(stop, &defaultAction) // a test runner may ignore them
	}
	return open(t, pid)
}

func startTracer(t *testing.T, p *proc.Process) (*testenv.Program, *proc.Process) {
	cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), fmt.Sprint(tracedVariable, "=", p.PID))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // the kernel does not suspend an orphaned group
	tracer := testenv.StartProgram(t, cmd)
	return tracer, open(t, tracer.Process.Pid)
}

func checkpoint(word string) {
	fmt.Println(word)
	bufio.NewReader(os.Stdin).ReadString('\n')
}

func awaitSuspension(t *testing.T, p *proc.Process) {
	t.Helper()
	testenv.Eventually(t, "the suspension", func() bool { return isSuspended(p) })
}

func tracerOf(p *proc.Process) string { return (&Thread{TID: p.PID}).statusField("TracerPid") }

func TestSuspendedTracerHoldsNoThread(t *testing.T) {
	if p := traced(t); p != nil {
		for {
			err := WithStopped(t.Context(), p, func([]*Thread) error {
				checkpoint("ready")
				checkpoint("awake")
				return nil
			})
			if err != nil {
				t.Fatal(err)
			}
			checkpoint("released")
		}
	}
	program, p := startWaits(t)
	tracer, self := startTracer(t, p)
	for _, stop := range []unix.Signal{unix.SIGTSTP, unix.SIGSTOP, unix.SIGTTOU, unix.SIGTTIN, unix.SIGTSTP} {
		tracer.Process.Signal(stop)
		time.Sleep(heartbeat)
		tracer.Advance("awake")
		tracer.Resume()
		if stop != unix.SIGSTOP {
			awaitSuspension(t, self)
		}
		program.Advance("alive")
		tracer.Process.Signal(unix.SIGCONT)
		tracer.Await("released")

		// With nothing held, the signal has its usual effect.
		tracer.Process.Signal(stop)
		awaitSuspension(t, self)
		tracer.Process.Signal(unix.SIGCONT)
		tracer.Advance("ready")
	}
}

func TestExitIsCaughtAfterASuspension(t *testing.T) {
	if p := traced(t); p != nil {
		main := &Thread{TID: p.PID}
		start := func() error {
			defer fmt.Println("ready")
			return main.seizeAgain()
		}
		if err := RunToExit(t.Context(), p, start, func(*Thread) { fmt.Println("exiting") }); err != nil {
			t.Fatal(err)
		}
		return
	}
	program, p := startWaits(t)
	tracer, self := startTracer(t, p)
	tracer.Process.Signal(unix.SIGTSTP)
	awaitSuspension(t, self)
	if pid := tracerOf(p); pid != "0" {
		t.Fatalf("traced by %s, which is suspended", pid)
	}
	tracer.Process.Signal(unix.SIGCONT)
	testenv.Eventually(t, "the tracer's return", func() bool { return tracerOf(p) != "0" })
	program.Process.Signal(unix.SIGTERM)
	tracer.Await("exiting")
}

func TestOthersRunWhileAThreadIsInVfork(t *testing.T) {
	testenv.Root(t)
	program := testenv.StartProgram(t, exec.Command(testenv.Build(t, "testdata/vfork.c")))
	p := open(t, program.Process.Pid)
	defer program.Resume()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := WithStopped(ctx, p, nil); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "vfork") {
		t.Errorf("got %v", err)
	}

	held := make(chan string, 1)
	go func() {
		err := WithStopped(t.Context(), p, func([]*Thread) error {
			held <- states(p)
			return nil
		})
		if err != nil {
			held <- err.Error()
		}
	}()
	tids, err := p.Threads()
	if err != nil {
		t.Fatal(err)
	}
	testenv.Eventually(t, "a wait for the thread in vfork alone", func() bool {
		return (&Thread{TID: tids[1]}).statusField("TracerPid") != "0" && tracerOf(p) == "0" && states(p) == "SD"
	})
	program.Resume()
	if got := <-held; got != "tt" {
		t.Errorf("after the vfork: %s", got)
	}
}
