package proc

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

const someMaps = "5581a000-5581b000 r-xp 00002000 fe:01 77                   /opt/two  spaces/app (deleted)\n" +
	"7f00-8f00 rw-s 00000000 00:00 0 \n"

func TestParseMaps(t *testing.T) {
	got, err := ParseMaps(strings.NewReader(someMaps))
	want := []Mapping{
		{Start: 0x5581a000, End: 0x5581b000, Offset: 0x2000, Read: true, Exec: true, Device: unix.Mkdev(0xfe, 1), Inode: 77, Path: "/opt/two  spaces/app"},
		{Start: 0x7f00, End: 0x8f00, Read: true, Write: true, Shared: true},
	}
	if err != nil || len(got) != 2 || got[0] != want[0] || got[1] != want[1] {
		t.Errorf("got %+v, %v", got, err)
	}
}

func FuzzParseMaps(f *testing.F) {
	f.Add(someMaps)
	f.Fuzz(func(t *testing.T, text string) {
		if got, _ := ParseMaps(strings.NewReader(text)); len(got) > strings.Count(text, "\n")+1 {
			t.Errorf("%d mappings from %q", len(got), text)
		}
	})
}

func TestRootConfinesPaths(t *testing.T) {
	outside := t.TempDir()
	inside := filepath.Join(outside, "root")
	if err := errors.Join(
		os.Mkdir(inside, 0o755),
		os.WriteFile(filepath.Join(outside, "file"), []byte("outside"), 0o644),
		os.WriteFile(filepath.Join(inside, "file"), []byte("inside"), 0o644),
		os.Symlink("../../file", filepath.Join(inside, "up")),
		os.Symlink(filepath.Join(outside, "file"), filepath.Join(inside, "absolute")),
		syscall.Mkfifo(filepath.Join(inside, "fifo"), 0o644),
	); err != nil {
		t.Fatal(err)
	}
	dir, err := os.Open(inside)
	if err != nil {
		t.Fatal(err)
	}
	root := &Root{dir: dir}
	defer root.Close()
	for path, want := range map[string]string{"/file": "inside", "../file": "inside", "/up": "inside", "/absolute": "", "/fifo": "", "/": ""} {
		var got []byte
		if f, err := root.Open(path); err == nil {
			got, _ = io.ReadAll(f)
			f.Close()
		}
		if string(got) != want {
			t.Errorf("%s holds %q, want %q", path, got, want)
		}
	}
	if _, err := root.OpenMapped(Mapping{Path: "/file", Inode: 1}); err == nil {
		t.Error("a file that replaced the mapped one was accepted")
	}
}

func TestHandleOutlivesItsProcess(t *testing.T) {
	cmd := exec.Command("sleep", "600")
	testenv.Start(t, cmd)
	p, err := Open(cmd.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	testenv.Eventually(t, "the exec", func() bool { return p.Comm() == "sleep" })
	cmd.Process.Kill()
	cmd.Wait()
	if _, err := p.Maps(); !errors.Is(err, ErrGone) {
		t.Errorf("got %v, want ErrGone", err)
	}
}

func TestNoDescriptorsIsNotAnExit(t *testing.T) {
	self, err := Open(os.Getpid())
	if err != nil {
		t.Fatal(err)
	}
	defer self.Close()
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		t.Fatal(err)
	}
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}); err != nil {
		t.Fatal(err)
	}
	if _, err := self.LiveThread(); !errors.Is(err, syscall.EMFILE) {
		t.Errorf("got %v, want EMFILE", err)
	}
}
