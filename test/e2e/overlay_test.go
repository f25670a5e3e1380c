package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestOverlayContainerAfterCopyUp(t *testing.T) {
	testenv.Root(t)
	eachHook(t, func(t *testing.T, hook string) {
		program, pid := container(t, "testdata/edges.c")
		root, copied := fmt.Sprintf("/proc/%d/root/", pid), 0
		err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			copied++
			return os.Chmod(path, 0o755)
		})
		if err != nil || copied == 0 {
			t.Fatalf("copied %d files up: %v", copied, err)
		}
		run := attach(t, pid, exact(1, "-hook", hook)...)
		printed, got := program.Advance("done"), run.stop()
		checkTruth(t, printed, got.labelled("pid", fmt.Sprint(pid)), 1)
		checkWhole(t, got)
	})
}
