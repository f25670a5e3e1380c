package ptrace

import (
	"errors"
	"os/exec"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func callGetpid(c *Caller) error {
	_, err := c.Call("getpid", unix.SYS_GETPID)
	return err
}

func TestSIGSTOPDuringAStopTakesEffect(t *testing.T) {
	testenv.Root(t)
	binary := testenv.Build(t, "testdata/reader.c")
	programs := map[string][]string{"one thread": nil, "three threads": {"threads"}}
	actions := map[string]func(p *proc.Process, threads []*Thread) error{
		"held": func(p *proc.Process, _ []*Thread) error { return unix.Kill(p.PID, unix.SIGSTOP) },
		"run briefly": func(p *proc.Process, threads []*Thread) error {
			unix.Kill(p.PID, unix.SIGSTOP)
			main := slices.DeleteFunc(slices.Clone(threads), func(thread *Thread) bool { return thread.TID != p.PID })
			for range 3 {
				if err := RunBriefly(t.Context(), main); err != nil {
					return err
				}
			}
			return nil
		},
		"before a call": func(p *proc.Process, threads []*Thread) error {
			unix.Kill(p.PID, unix.SIGSTOP)
			return WithVDSOCaller(t.Context(), threads, callGetpid)
		},
		"after a call": func(p *proc.Process, threads []*Thread) error {
			return WithVDSOCaller(t.Context(), threads, func(c *Caller) error {
				defer unix.Kill(p.PID, unix.SIGSTOP)
				return callGetpid(c)
			})
		},
	}
	for programName, args := range programs {
		for actionName, action := range actions {
			t.Run(programName+"/"+actionName, func(t *testing.T) {
				program := testenv.StartProgram(t, exec.Command(binary, args...))
				p := open(t, program.Process.Pid)
				for range 3 {
					if err := Undisturbed(t.Context(), p, func(threads []*Thread) error { return action(p, threads) }); err != nil {
						t.Fatal(err)
					}
					awaitSuspension(t, p)
					program.Process.Signal(unix.SIGCONT)
					program.Advance("alive")
				}
			})
		}
	}
}

// The signal arrives at any point of the stop, the calls and the release.
func TestSIGSTOPAtARandomTimeTakesEffect(t *testing.T) {
	testenv.Root(t)
	program := testenv.StartProgram(t, exec.Command(testenv.Build(t, "testdata/reader.c"), "threads"))
	p := open(t, program.Process.Pid)
	for round := range testenv.StressCycles(50) {
		go func() {
			sleep(time.Duration(round%50) * 40 * time.Microsecond)
			unix.Kill(p.PID, unix.SIGSTOP)
		}()
		err := Undisturbed(t.Context(), p, func(threads []*Thread) error {
			return WithVDSOCaller(t.Context(), threads, callGetpid)
		})
		if err != nil {
			t.Fatal(err)
		}
		awaitSuspension(t, p)
		program.Process.Signal(unix.SIGCONT)
		program.Advance("alive")
	}
}

// The launcher runs a command through its loader even if a SIGSTOP has arrived.
func TestSIGSTOPBeforeRunToExitTakesEffect(t *testing.T) {
	testenv.Root(t)
	program := testenv.StartProgram(t, exec.Command(testenv.Build(t, "testdata/reader.c")))
	p := open(t, program.Process.Pid)
	program.Process.Signal(unix.SIGSTOP)
	awaitSuspension(t, p)
	main := &Thread{TID: p.PID}
	held := make(chan struct{})
	start := func() error {
		defer close(held)
		return errors.Join(main.seizeAgain(), main.awaitStop(t.Context()), main.RunToSyscall(time.Minute))
	}
	ended := make(chan error, 1)
	go func() { ended <- RunToExit(t.Context(), p, start, func(*Thread) {}) }()
	<-held
	for range 10 {
		time.Sleep(10 * time.Millisecond)
		if states(p) == "S" {
			t.Error("the process runs again")
			break
		}
	}
	program.Process.Signal(unix.SIGCONT)
	program.Advance("alive")
	program.Process.Signal(unix.SIGTERM)
	if err := <-ended; err != nil {
		t.Error(err)
	}
}
