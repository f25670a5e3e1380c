package codemap

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

// releaser calls Release on a clock of its own, for long enough that every pause ends.
type releaser struct {
	files *Files
	now   time.Time
}

func (r *releaser) run(kept []*Object, spaces ...*Space) {
	for range 4 {
		r.now = r.now.Add(time.Hour)
		r.files.Release(r.now, slices.Values(spaces), kept, func(*Object) {})
	}
}

func isOpen(object *Object) bool {
	_, err := object.OS().Stat()
	return err == nil
}

func TestDeletedFileIsClosedAndKeepsItsNames(t *testing.T) {
	t.Parallel()
	files, plugin := newFiles(t), buildPlugin(t, "remembered")
	twin := testenv.Copy(t, plugin, t.TempDir())
	h, r := startHost(t, plugin, "unload"), releaser{files, time.Now()}
	space := h.space(t, files)
	frame, object := h.frame(space), space.find(h.pc).Object
	other := startHost(t, twin)
	otherSpace := other.space(t, files)

	must(t, os.Remove(plugin))
	r.run(nil, space, otherSpace)
	if !files.open[object] {
		t.Fatal("a file that is mapped was closed")
	}
	h.Advance("unload")
	r.run([]*Object{object}, space, otherSpace)
	if !files.open[object] {
		t.Fatal("a file that is probed was closed")
	}
	r.run(nil, space, otherSpace)
	testenv.Eventually(t, "the deleted file is closed", func() bool { return !isOpen(object) })
	if space.find(h.pc) != nil {
		t.Error("its region is still there")
	}

	// The copy that is still loaded now serves for unwinding, and for frames that are new.
	table, offset, _ := otherSpace.Code(other.pc)
	addr, _ := otherSpace.find(other.pc).Object.Addr(offset)
	other.pc++
	later := other.frame(otherSpace)
	if _, _, ok := table.Function(addr); !ok || nameOf(files, later) != "remembered" {
		t.Errorf("in the other copy: unwinding %v, name %q", ok, nameOf(files, later))
	}

	object = otherSpace.find(other.pc).Object
	must(t, os.Remove(twin))
	r.run(nil, space)
	testenv.Eventually(t, "the copy is closed", func() bool { return !isOpen(object) })
	lines := files.symbols.Resolve(frame.File.Key, frame.Offset)
	if len(lines) != 1 || lines[0].Function != "remembered" || filepath.Base(lines[0].File) != "plugin.c" || nameOf(files, later) != "remembered" {
		t.Errorf("got %v and %q", lines, nameOf(files, later))
	}
}

func TestUnloadedFileLetsItsMountGo(t *testing.T) {
	testenv.Root(t)
	// The mount is in a namespace of this thread's own, which ends with the test.
	runtime.LockOSThread()
	folder, files := t.TempDir(), newFiles(t)
	must(t, unix.Unshare(unix.CLONE_NEWNS))
	must(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	must(t, unix.Mount("none", folder, "tmpfs", 0, ""))
	h, r := startHost(t, testenv.Copy(t, buildPlugin(t, "mounted"), folder), "unload"), releaser{files, time.Now()}
	space := h.space(t, files)
	frame := h.frame(space)
	h.Advance("unload")
	r.run(nil, space)
	testenv.Eventually(t, "it can be unmounted", func() bool { return unix.Unmount(folder, 0) == nil })
	if got := nameOf(files, frame); got != "mounted" {
		t.Errorf("got %q", got)
	}
}
