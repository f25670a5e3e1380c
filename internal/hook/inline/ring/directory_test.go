package ring

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func bindTestSocket(t *testing.T, parentPath, name, secret string) *socketDirectory {
	t.Helper()
	parent, err := os.Open(parentPath)
	if err != nil {
		t.Fatal(err)
	}
	defer parent.Close()
	socket, err := createSocket(nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unix.Close(socket) })
	directory, err := bindInDirectory(socket, parent, name, secret)
	if err != nil {
		t.Fatal(err)
	}
	return directory
}

func TestSocketNameIsHiddenFromOtherUsers(t *testing.T) {
	const name, secret = namePrefix + "0000000000000001", "5ec2e75ec2e75ec2"
	parent := t.TempDir()
	directory := bindTestSocket(t, parent, name, secret)
	for path, expected := range map[string]os.FileMode{name: os.ModeDir | 0o711, name + "/" + secret: os.ModeSocket | 0o666} {
		if info, err := os.Lstat(filepath.Join(parent, path)); err != nil || info.Mode() != expected {
			t.Errorf("%s: got %v and %v, expected the mode %v", path, info, err, expected)
		}
	}
	if sockets, err := os.ReadFile("/proc/net/unix"); err != nil || strings.Contains(string(sockets), secret) {
		t.Errorf("/proc/net/unix shows the secret, or gave %v", err)
	}
	directory.remove()
	if entries, _ := os.ReadDir(parent); len(entries) > 0 {
		t.Errorf("%v is left", entries)
	}
}

func TestOnlyTheDirectoryOfADeadServerIsRemoved(t *testing.T) {
	const dead, running = namePrefix + "0000000000000001", namePrefix + "0000000000000002"
	parent, hourAgo := t.TempDir(), time.Now().Add(-time.Hour)
	bindTestSocket(t, parent, dead, "a").close()
	defer bindTestSocket(t, parent, running, "b").remove()
	for _, name := range []string{dead, running} {
		if err := os.Chtimes(filepath.Join(parent, name), hourAgo, hourAgo); err != nil {
			t.Fatal(err)
		}
	}
	bindTestSocket(t, parent, namePrefix+"0000000000000003", "c").remove()
	if entries, _ := os.ReadDir(parent); len(entries) != 1 || entries[0].Name() != running {
		t.Errorf("%v is left, expected only %s", entries, running)
	}
}
