package codemap

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv"
)

const fixedID = "-Wl,--build-id=0x0123456789abcdef"

func frameIn(t *testing.T, files *Files, plugin string) aggregate.Frame {
	h := startHost(t, plugin)
	return h.frame(h.space(t, files))
}

func TestFilesWithOneBuildID(t *testing.T) {
	t.Parallel()
	files, original := newFiles(t), buildPlugin(t, "first", fixedID)
	stripped := filepath.Join(t.TempDir(), "stripped.so")
	testenv.Run(t, "strip", "-o", stripped, original)
	first := frameIn(t, files, stripped)
	if copied := frameIn(t, files, original); copied != first || first.File.ID != "0123456789abcdef" {
		t.Errorf("a file gives %+v, and its stripped copy %+v", copied.File, first.File)
	}
	frames := map[string]aggregate.Frame{
		"first":  first,
		"other":  frameIn(t, files, buildPlugin(t, "other", fixedID)),
		"larger": frameIn(t, files, buildPlugin(t, "larger", fixedID, "-DSTEPS=900")),
	}
	ids := map[string]bool{}
	for want, frame := range frames {
		if got := nameOf(files, frame); got != want || ids[frame.File.ID] || frame.File.BuildID != first.File.ID {
			t.Errorf("%s is named %q, in %+v", want, got, frame.File)
		}
		ids[frame.File.ID] = true
	}
}

func TestOverwrittenFileNeverGivesTheNewNames(t *testing.T) {
	for _, id := range []string{fixedID, "-Wl,--build-id", "-Wl,--build-id=none"} {
		t.Run(id, func(t *testing.T) {
			t.Parallel()
			files, plugin, next := newFiles(t), buildPlugin(t, "old_name", id), buildPlugin(t, "new_name", id)
			testenv.Run(t, "touch", "-r", plugin, next)
			old := frameIn(t, files, plugin)
			testenv.Run(t, "cp", "-p", next, plugin)
			if got := nameOf(files, frameIn(t, files, plugin)); got != "new_name" {
				t.Errorf("the new code is named %q", got)
			}
			if got := nameOf(files, old); got != "" {
				t.Errorf("the old code is named %q", got)
			}
			if problems := files.symbols.Status().Problems; len(problems) != 1 || !strings.Contains(problems[0].Effect(), "overwritten") {
				t.Errorf("got problems %v", problems)
			}
		})
	}
}

func TestTouchedFileKeepsItsNames(t *testing.T) {
	t.Parallel()
	files, plugin := newFiles(t), buildPlugin(t, "kept")
	frame := frameIn(t, files, plugin)
	testenv.Run(t, "touch", "-d", "tomorrow", plugin)
	if got := nameOf(files, frame); got != "kept" {
		t.Errorf("got %q", got)
	}
}
