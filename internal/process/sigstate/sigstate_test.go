package sigstate

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

// The test binary runs itself twice: to apply a state and exec, and then to print what it inherited.
func TestInheritedStateSurvivesTheRuntime(t *testing.T) {
	const stageVariable = "SIGSTATE_STAGE"
	const catchable = ^Set(1<<(syscall.SIGKILL-1) | 1<<(syscall.SIGSTOP-1))
	expected := State{Ignored: 0xdb6db6db6db6db6d & catchable, Blocked: 0xb6db6db6db6db6db & catchable}
	args := []string{"/proc/self/exe", "-test.run=^" + t.Name() + "$"}
	switch os.Getenv(stageVariable) {
	case "apply":
		runtime.LockOSThread()
		if err := expected.Apply(); err != nil {
			t.Fatal(err)
		}
		t.Fatal(syscall.Exec(args[0], args, []string{stageVariable + "=print"}))
	case "print":
		fmt.Println(GetInherited())
		return
	}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = []string{stageVariable + "=apply"}
	output, err := cmd.CombinedOutput()
	if err != nil || !strings.HasPrefix(string(output), fmt.Sprintln(expected, nil)) {
		t.Errorf("got %s (%v), expected %v", output, err, expected)
	}
}
