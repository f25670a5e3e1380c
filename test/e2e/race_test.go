package e2e

import (
	"os"
	"path/filepath"
	"testing"
)

// `make test-race` names a race-built binary in $ALLOCPROF. It reports to files, since a test may
// ignore allocprof's messages and status, or kill it.

func raceFolder(root string) string { return filepath.Join(root, scratch, "races") }

func raceOptions() string { return "atexit_sleep_ms=0 log_path=" + raceFolder("/") + "/report" }

// failOnRace fails the test at its end if an allocprof whose root folder is root has reported a race.
func failOnRace(t testing.TB, root string) {
	folder := raceFolder(root)
	os.MkdirAll(folder, 0o755)
	os.Chmod(folder, 0o777) // some tests run allocprof as another user
	t.Cleanup(func() {
		reports, err := os.ReadDir(folder)
		if err != nil {
			t.Error(err)
		}
		for _, report := range reports {
			path := filepath.Join(folder, report.Name())
			t.Errorf("allocprof has a data race:\n%s", textOf(t, path))
			os.Remove(path)
		}
	})
}
