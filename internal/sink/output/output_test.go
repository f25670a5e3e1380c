package output

import (
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestFileIsPrivateAndBelongsToTheSudoUser(t *testing.T) {
	testenv.Root(t)
	t.Setenv("SUDO_UID", "1234")
	t.Setenv("SUDO_GID", "5678")
	defer syscall.Umask(syscall.Umask(0))
	const absent = 0
	for existing, expected := range map[os.FileMode]os.FileMode{absent: 0o640, 0o666: 0o640, 0o600: 0o600, 0o404: 0o600} {
		path := filepath.Join(t.TempDir(), "heap.pb.gz")
		if existing != absent {
			if err := os.WriteFile(path, nil, existing); err != nil {
				t.Fatal(err)
			}
		}
		file, err := Create(path)
		if err != nil {
			t.Fatal(err)
		}
		if err := file.Write(func(io.Writer) error { return nil }); err != nil {
			t.Fatal(err)
		}
		var stat syscall.Stat_t
		err = syscall.Stat(path, &stat)
		if mode := os.FileMode(stat.Mode).Perm(); err != nil || mode != expected || stat.Uid != 1234 || stat.Gid != 5678 {
			t.Errorf("over %v: got %v, owner %d:%d, %v; expected %v", existing, mode, stat.Uid, stat.Gid, err, expected)
		}
	}
}
