package e2e

import (
	"strings"
	"testing"
)

func TestProcessSurvivesCopyingItsProbedText(t *testing.T) {
	checkTextMoves(t, build(t, "movetext.c", "-static"), "mmap", "munmap", "writable", "mremap", "file", "child")
}

func checkTextMoves(t *testing.T, binary string, methods ...string) {
	for _, method := range methods {
		t.Run(method, func(t *testing.T) {
			program := start(t, binary, method)
			profiler := attach(t, program.Process.Pid, "-hook", "uprobe")
			program.Advance("moved")
			profile := profiler.stop()
			program.Advance("done")
			if !strings.Contains(profiler.log(), "was replaced with a copy") {
				t.Errorf("the loss of the live heap is not reported:\n%s", profiler.log())
			}
			if live := profile.under("allocate_block").total("inuse_space"); live != 0 {
				t.Errorf("%d bytes that were freed in the copied text are live", live)
			}
		})
	}
}
