package proc

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

// overlaid is a process that has mapped root/file of an overlay, in a mount namespace of its own.
// Each layer is a new tmpfs, so their inode numbers collide.
type overlaid struct {
	*Process
	t       *testing.T
	folder  string
	program *testenv.Program
}

func startOverlaid(t *testing.T, mapper, prepare, options string) *overlaid {
	t.Helper()
	folder := t.TempDir()
	cmd := exec.Command("sh", "-ec", `mkdir a b up root
		for layer in a b up; do mount -t tmpfs none $layer; done
		mkdir up/upper up/work
		echo decoy >b/file
		echo original >a/file
		`+prepare+`
		mount -t overlay none -o `+options+`,upperdir=up/upper,workdir=up/work root
		exec "$0" root/file`, mapper)
	cmd.Dir, cmd.SysProcAttr = folder, &unix.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	program := testenv.StartProgram(t, cmd)
	p, err := Open(cmd.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { p.Close() })
	return &overlaid{p, t, folder, program}
}

func (o *overlaid) run(script string) {
	o.t.Helper()
	testenv.Run(o.t, "sh", "-ec", fmt.Sprintf("cd /proc/%d/cwd; %s", o.PID, script))
}

// mappings lists the mappings of the file.
func (o *overlaid) mappings() []Mapping {
	o.t.Helper()
	mappings, err := o.Maps()
	mappings = slices.DeleteFunc(mappings, func(m Mapping) bool { return m.Path != filepath.Join(o.folder, "root/file") })
	if err != nil || len(mappings) == 0 {
		o.t.Fatalf("the file is not mapped: %v", err)
	}
	return mappings
}

func (o *overlaid) open(m Mapping) *os.File {
	o.t.Helper()
	f, err := o.OpenMapped(m)
	if err != nil {
		o.t.Fatal(err)
	}
	o.t.Cleanup(func() { f.Close() })
	return f
}

func (o *overlaid) expect(m Mapping, text string, probeable error) {
	o.t.Helper()
	f := o.open(m)
	if got, err := io.ReadAll(f); err != nil || string(got) != text {
		o.t.Errorf("the file holds %q, %v; want %q", got, err, text)
	}
	if err := o.CheckProbeable(m, f); !errors.Is(err, probeable) {
		o.t.Errorf("CheckProbeable gave %v, want %v", err, probeable)
	}
}

func TestOpenMappedOnOverlay(t *testing.T) {
	testenv.Root(t)
	mapper := testenv.Build(t, "testdata/mapper.c")
	const change = "echo changed >root/file"
	for name, c := range map[string]struct{ prepare, options, change string }{
		"untouched":          {"", "lowerdir=a:b,xino=off", ":"},
		"copied up":          {"", "lowerdir=a:b,xino=off", change},
		"xino":               {"", "lowerdir=$PWD/a:$PWD/b,xino=on", change},
		"copied up, deleted": {"", "lowerdir=a:b", change + "; rm root/file"},
		"copied up, linked":  {"ln a/file a/link", "lowerdir=a:b", change},
		"replaced":           {"", "lowerdir=a:b", "echo new >root/new; mv root/new root/file"},
		"odd names":          {"mkdir 'a/x y:z'; mv a/file a/x*", `'lowerdir=a/x y\:z:b'`, change},
	} {
		t.Run(name, func(t *testing.T) {
			o := startOverlaid(t, mapper, c.prepare, c.options)
			o.run(c.change)
			o.expect(o.mappings()[0], "original\n", nil)
		})
	}

	t.Run("copied up after it was opened", func(t *testing.T) {
		o := startOverlaid(t, mapper, "", "lowerdir=a:b")
		m := o.mappings()[0]
		f := o.open(m)
		o.run("chmod 600 root/file")
		if err := o.CheckProbeable(m, f); !errors.Is(err, ErrCopiedUp) {
			t.Errorf("got %v, want ErrCopiedUp", err)
		}
		o.expect(m, "original\n", nil)
	})

	t.Run("both copies mapped", func(t *testing.T) {
		o := startOverlaid(t, mapper, "ln a/file a/link", "lowerdir=a:b")
		first := o.mappings()[0]
		o.run(change)
		o.program.Advance("ready")
		later := slices.DeleteFunc(o.mappings(), func(m Mapping) bool { return m.Start == first.Start })
		o.expect(first, "original\n", nil)
		o.expect(later[0], "changed\n", nil)
	})

	t.Run("the layer is out of reach", func(t *testing.T) {
		// The next layer has a file of the same name and inode number, which must not pass for it.
		o := startOverlaid(t, mapper, "", "lowerdir=a:b")
		o.run("chmod 600 root/file; mv a/file a/moved")
		o.expect(o.mappings()[0], "original\n", ErrCopiedUp)
		o.run(change)
		if _, err := o.OpenMapped(o.mappings()[0]); err == nil {
			t.Error("a copy with other contents was accepted")
		}
	})
}

func TestLayerPaths(t *testing.T) {
	for _, c := range []struct{ mount, options, chroot, file, want string }{
		{"/ /", "lowerdir=/l/1:/l/2,upperdir=/u", "/", "/lib/c.so", "/l/2/lib/c.so"},
		{"/ /", "lowerdir=7/fs:6/fs,upperdir=/var/snapshots/9/fs", "/", "/lib/c.so", "/var/snapshots/6/fs/lib/c.so"},
		{"/ /", `lowerdir+=/a\040b:c,lowerdir+=/d`, "/jail", "/jail/c.so", "/a b:c/c.so"},
		{"/usr /opt", "lowerdir=/l", "/", "/opt/c.so", "/l/usr/c.so"},
	} {
		mount, _ := parseOverlayMount("9 1 0:40 " + c.mount + " rw shared:1 - overlay none rw," + c.options)
		if got := mount.layerPaths(c.chroot, c.file); !slices.Contains(got, c.want) {
			t.Errorf("%s: got %q, want %s among them", c.options, got, c.want)
		}
	}
	many := overlayMount{point: "/", upper: strings.Repeat("/u", 2000), lowers: slices.Repeat([]string{"l"}, 500)}
	if got := len(many.layerPaths("/", "/file")); got != maxLayerPaths {
		t.Errorf("%d paths, want %d", got, maxLayerPaths)
	}
}
