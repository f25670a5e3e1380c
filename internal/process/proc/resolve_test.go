package proc

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestResolveAgreesWithOpenat2(t *testing.T) {
	directory, err := os.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	root := &Root{dir: directory}
	defer root.Close()
	testenv.Run(t, "sh", "-ec", `cd "$0"; mkdir -p a/b; touch file a/file a/b/file
		ln -s /a/b absolute; ln -s ../../../../.. a/up; ln -s b/file a/relative; ln -s loop loop; ln -s absent dangling`, directory.Name())
	names := []string{"", ".", "..", "a", "b", "file", "absolute", "up", "relative", "loop", "dangling"}
	check := func(path string) {
		var got, expected unix.Stat_t
		fd, expectedErr := unix.Openat2(int(directory.Fd()), path, &unix.OpenHow{Flags: unix.O_PATH, Resolve: unix.RESOLVE_IN_ROOT})
		if expectedErr == unix.EAGAIN { // another process renamed or mounted something
			return
		}
		if expectedErr == nil {
			unix.Fstat(fd, &expected)
			unix.Close(fd)
		}
		handle, _, err := root.resolve(path)
		if err == nil {
			unix.Fstat(int(handle.Fd()), &got)
			handle.Close()
		}
		if !errors.Is(err, expectedErr) || got.Ino != expected.Ino {
			t.Errorf("%s: got inode %d, %v; expected %d, %v", path, got.Ino, err, expected.Ino, expectedErr)
		}
	}
	for _, first := range names {
		for _, second := range names {
			for _, third := range names {
				check(first + "/" + second + "/" + third)
			}
		}
	}
}
