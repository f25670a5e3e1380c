package bench

import (
	"path/filepath"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func plantedCgo(flags ...string) func(*testing.T) *session {
	return func(t *testing.T) *session {
		binary := filepath.Join(t.TempDir(), "planted")
		testenv.Run(t, "env", append([]string{"CGO_ENABLED=1", "GOWORK=off", "go", "build", "-C", "testdata/cgo", "-o", binary}, flags...)...)
		return profileCommand(t, binary)
	}
}
