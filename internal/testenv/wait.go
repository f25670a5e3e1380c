package testenv

import (
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// watched maps each *exec.Cmd that Watch was given to its watch.
var watched sync.Map

type watch struct {
	test string
	log  func() string
}

// Watch makes Eventually fail at once, in this test and its subtests, when cmd has ended and the
// test has not waited for it. The failure shows the log. cmd may start later.
func Watch(t testing.TB, cmd *exec.Cmd, log func() string) {
	watched.Store(cmd, watch{t.Name(), log})
	t.Cleanup(func() { watched.Delete(cmd) })
}

// Eventually polls until holds is true. The limit only ends a test that would hang.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(90 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		// In this order, as a process may make the condition true just before it ends.
		cmd, log := endedProcess(t)
		switch {
		case holds():
			return
		case cmd != nil:
			t.Fatalf("%s ended while the test waited for %s:\n%s", cmd.Path, what, log())
		case time.Now().After(deadline):
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func endedProcess(t testing.TB) (cmd *exec.Cmd, log func() string) {
	for key, value := range watched.Range {
		cmd, w := key.(*exec.Cmd), value.(watch)
		if strings.HasPrefix(t.Name()+"/", w.test+"/") && cmd.Process != nil && isZombie(cmd.Process.Pid) {
			return cmd, w.log
		}
	}
	return nil, nil
}

func isZombie(child int) bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, child, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	return err == nil && info.Signo != 0
}
