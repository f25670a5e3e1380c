package e2e

import (
	"fmt"
	"testing"
)

func TestCallersFarFromTheStackPointer(t *testing.T) {
	t.Parallel()
	binary := build(t, "far.c")
	eachHook(t, func(t *testing.T, hook string) {
		program := start(t, binary, fmt.Sprint(hook == "uprobe"))
		run := attach(t, program.Process.Pid, "-hook", hook)
		printed := program.Advance("done")
		got := run.stop().under("fill")
		checkTruth(t, printed, got.under("each"), mib)
		checkWhole(t, got)
		for _, caller := range []string{"interrupted", "large"} {
			if got.under(caller).under("each").total("resident_space") == 0 {
				t.Errorf("no page has %s and its caller", caller)
			}
		}
	})
}
