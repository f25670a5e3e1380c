package ptrace

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Trace runs f on a new OS thread, and returns when that has ended. Its end releases every tracee,
// also those that PTRACE_DETACH cannot: those that have not stopped, and those that died.
// Until then Ctrl-Z is put off, and SIGSTOP is undone.
func Trace(f func() error) error {
	g, err := acquireGuard()
	if err != nil {
		return err
	}
	defer g.release()
	return runOnThread(f)
}

func runOnThread(f func() error) (err error) {
	ending := make(chan int, 1)
	onOwnThread(func() {
		defer func() { ending <- unix.Gettid() }()
		unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(pollInterval), 0, 0, 0) // the process is stopped while we poll
		err = f()
	})
	for tid := <-ending; unix.Tgkill(os.Getpid(), tid, 0) == nil; {
		sleep(pollInterval)
	}
	return err
}

// onOwnThread runs f on an OS thread that ends with it.
func onOwnThread(f func()) {
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			f()
			return
		}
		// Go never ends the main thread, so keep it busy until another has taken the job.
		taken := make(chan struct{})
		onOwnThread(func() {
			close(taken)
			f()
		})
		<-taken
		runtime.UnlockOSThread()
	}()
}
