package archive

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

func open(t *testing.T, folder string, options Options) *Archive {
	t.Helper()
	options.Kind = "snapshot"
	a, err := Open(folder, options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(a.Close)
	return a
}

func text(contents string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, contents)
		return err
	}
}

func save(t *testing.T, a *Archive, at time.Time, note, contents string) string {
	t.Helper()
	path, err := a.Save(at, note, text(contents))
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// expect checks the contents of all files, in the order of their names.
func expect(t *testing.T, folder string, want ...string) {
	t.Helper()
	entries, _ := os.ReadDir(folder)
	var got []string
	for _, entry := range entries {
		contents, _ := os.ReadFile(filepath.Join(folder, entry.Name()))
		got = append(got, string(contents))
	}
	if !slices.Equal(got, want) {
		t.Errorf("the folder holds %q, want %q", got, want)
	}
}

func TestLimits(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "new")
	a := open(t, folder, Options{MaxFiles: 3, MaxBytes: 10})
	for _, contents := range []string{"a", "b", "c", "d"} {
		save(t, a, noon, "", contents)
	}
	expect(t, folder, "b", "c", "d")
	save(t, a, noon, "", "ninebytes")
	expect(t, folder, "d", "ninebytes")

	if _, err := a.Save(noon, "", text("over the limit")); err == nil {
		t.Error("a file over the limit was saved")
	}
	if _, err := a.Save(noon, "", func(w io.Writer) error { text("half")(w); return io.ErrShortWrite }); !errors.Is(err, io.ErrShortWrite) {
		t.Errorf("a failed write gives %v", err)
	}
	expect(t, folder, "d", "ninebytes")

	// The files of an earlier run count, and a clock that was set back does not lose the new one.
	save(t, open(t, folder, Options{MaxFiles: 2}), noon.Add(-time.Hour), "", "early")
	expect(t, folder, "early", "ninebytes")
}

func TestOtherFilesAreLeftAlone(t *testing.T) {
	folder, outside := t.TempDir(), t.TempDir()
	victim := filepath.Join(outside, "victim")
	for _, path := range []string{victim, folder + "/allocprof-crash-20200101T000000.000000Z.pb.gz", folder + "/allocprof-snapshot-mine.pb.gz"} {
		os.WriteFile(path, []byte("theirs"), 0o644)
	}
	os.Symlink(victim, folder+"/allocprof-snapshot-20200101T000000.000000Z.pb.gz")
	a := open(t, folder, Options{MaxFiles: 1})
	os.Symlink(victim, filepath.Join(folder, a.pending()))
	save(t, a, noon, "", "old")
	path := save(t, a, noon.Add(time.Second), "../\x1b[0m é"+strings.Repeat("n", 500), "new")
	if !strings.HasPrefix(path, folder+"/allocprof-snapshot-20260101T120001.000000Z-.._0m_nnn") {
		t.Errorf("the path is %q", path)
	}
	expect(t, folder, "theirs", "theirs", "new", "theirs")
	expect(t, outside, "theirs")
}

func TestOwner(t *testing.T) {
	testenv.Root(t)
	existing := t.TempDir()
	created := filepath.Join(existing, "new")
	options := Options{Owner: &syscall.Credential{Uid: 1234, Gid: 5678}}
	open(t, existing, options)
	file := save(t, open(t, created, options), noon, "", "a")
	for path, want := range map[string]bool{existing: false, created: true, file: true} {
		var stat syscall.Stat_t
		if syscall.Stat(path, &stat); (stat.Uid == 1234 && stat.Gid == 5678) != want {
			t.Errorf("%s belongs to %d:%d", path, stat.Uid, stat.Gid)
		}
	}
}

func TestOpenNamesTheCause(t *testing.T) {
	for folder, want := range map[string]string{"archive.go": "not a directory", "absent/below": "no such file"} {
		if _, err := Open(folder, Options{Kind: "snapshot"}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v", folder, err)
		}
	}
}
