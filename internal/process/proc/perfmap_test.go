package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

const perfMapUID = 54321

// startPerfMapOwner starts a process in its own user and PID namespaces, where it is root and PID 1.
// It returns the process's perf map in an empty root, and the map's path outside that root.
func startPerfMapOwner(t *testing.T) (perfMap *PerfMap, path string, cmd *exec.Cmd) {
	testenv.Root(t)
	idMap := []syscall.SysProcIDMap{{ContainerID: 0, HostID: perfMapUID, Size: 1}}
	cmd = exec.Command("sleep", "600")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID, UidMappings: idMap, GidMappings: idMap,
		Credential: &syscall.Credential{NoSetGroups: true},
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		cmd.Process.Kill()
		cmd.Wait()
	})
	process, err := Open(cmd.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	defer process.Close()
	directory, err := os.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { directory.Close() })
	path = filepath.Join(directory.Name(), "tmp/perf-1.map")
	perfMap, err = process.PerfMap(&Root{dir: directory})
	if err := errors.Join(err, os.Mkdir(filepath.Dir(path), 0o755)); err != nil {
		t.Fatal(err)
	}
	return perfMap, path, cmd
}

func writePerfMap(path string) error {
	return errors.Join(os.WriteFile(path, []byte("1000 10 name\n"), 0o644), os.Chown(path, perfMapUID, perfMapUID))
}

func TestOwnPerfMapIsTrustedAfterExit(t *testing.T) {
	perfMap, path, cmd := startPerfMapOwner(t)
	if _, err := perfMap.Open(); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("without a map: got %v, expected ErrNotExist", err)
	}
	if err := writePerfMap(path); err != nil {
		t.Fatal(err)
	}
	cmd.Process.Kill()
	cmd.Wait()
	file, err := perfMap.Open()
	if err != nil {
		t.Fatal(err)
	}
	file.Close()
}

func TestForeignPerfMapIsIgnored(t *testing.T) {
	for _, c := range []struct {
		name, reason string
		modify       func(path string) error
	}{
		{"root's", fmt.Sprint("belongs to UID 0, and the process has UID ", perfMapUID), func(path string) error { return os.Chown(path, 0, 0) }},
		{"stale", "older than the process", func(path string) error { return os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)) }},
		{"hard link", "2 hard links", func(path string) error { return os.Link(path, path+".other") }},
		{"symbolic link", "symbolic link", func(path string) error {
			return errors.Join(os.Rename(path, path+".other"), os.Symlink("perf-1.map.other", path))
		}},
		{"linked directory", "symbolic link", func(path string) error {
			directory := filepath.Dir(path)
			return errors.Join(os.Rename(directory, directory+".other"), os.Symlink("tmp.other", directory))
		}},
		{"FIFO", "not a regular file", func(path string) error { return errors.Join(os.Remove(path), syscall.Mkfifo(path, 0o644)) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			perfMap, path, _ := startPerfMapOwner(t)
			if err := errors.Join(writePerfMap(path), c.modify(path)); err != nil {
				t.Fatal(err)
			}
			if _, err := perfMap.Open(); !errors.Is(err, ErrUntrusted) || !strings.Contains(err.Error(), c.reason) {
				t.Errorf("got %v, expected ErrUntrusted with %q", err, c.reason)
			}
		})
	}
}
