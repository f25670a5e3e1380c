package testenv

import (
	"fmt"
	"os/exec"
	"runtime"
	"strings"
	"testing"
)

// recorder keeps a failure in place of failing.
type recorder struct {
	testing.TB
	failure string
}

func (r *recorder) Fatalf(format string, args ...any) {
	r.failure = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestEventuallyStopsOnlyForAnUnexpectedEnd(t *testing.T) {
	cmd := exec.Command("true")
	Watch(t, cmd, func() string { return "last words" })
	Start(t, cmd)
	r, done := &recorder{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		Eventually(r, "nothing", func() bool { return false })
	}()
	<-done
	if !strings.Contains(r.failure, "last words") {
		t.Errorf("the failure is %q", r.failure)
	}

	cmd.Wait()
	polls := 0
	Eventually(t, "a second poll", func() bool {
		polls++
		return polls == 2
	})
}
