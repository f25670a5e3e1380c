package retainers

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/analysis/diff"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/ui/report"
)

func reopen(t *testing.T, result *Result) *model.Profile {
	t.Helper()
	var file bytes.Buffer
	path := filepath.Join(t.TempDir(), "held.pb.gz")
	if err := result.WriteProfile(&file); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, file.Bytes(), 0o600); err != nil {
		t.Fatal(err)
	}
	profiles, err := report.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	return profiles[0]
}

func TestTheFileReadsBackAsTheReport(t *testing.T) {
	program := start(t, testenv.Build(t, "testdata/many.c"), "4000")
	result := mustAnalyze(t, program.Process.Pid, trackList(program))
	p := reopen(t, result)
	var text strings.Builder
	report.WriteText(&text, p)
	if got := text.String(); !strings.Contains(got, "allocated at new_node") || got != reportOf(result) {
		t.Errorf("the file has\n%s\nand the report\n%s", got, reportOf(result))
	}
	if !slices.ContainsFunc(p.Rows, func(r model.Row) bool {
		return slices.Equal(r.Origin[r.OriginOwner:], []string{"new_node", "build", "main"})
	}) {
		t.Error("no row starts at the user's function")
	}
}

func row(name string, objects, bytes float64, holds ...*Group) *Group {
	return &Group{Name: name, Own: Amount{Objects: objects, Bytes: bytes}, Holds: holds}
}

func TestDiffSaysWhichHolderGrew(t *testing.T) {
	heap := func(thread, table string, tableBytes, entries, queue float64) *model.Profile {
		top := row("", 0, 0,
			row("g_cache", 0, 0, row("cache.slots: "+table, 1, tableBytes, row("entry", entries, entries*1024))),
			row("g_steady", 0, 0, row("1-2 MiB block", 1, 1<<20)),
			row("[stack of thread "+thread+"]", 0, 0, row("job", queue, queue*1024)))
		top.Finish()
		return reopen(t, &Result{PID: 1, Comm: "server", Roots: top.Holds})
	}
	result, err := diff.Compare(heap("7", "4-8 KiB block", 4096, 500, 300), heap("9", "16-32 KiB block", 16384, 2000, 200), nil)
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	result.WriteTable(&text, diff.Layout{Top: 20})
	const want = `
      CHANGE     BEFORE      AFTER      BLOCKS  HOLDER, AND WHAT IT HOLDS
    +1.5 MiB    504 KiB    2.0 MiB      +1,500  g_cache
    +1.5 MiB    504 KiB    2.0 MiB      +1,500    cache.slots: 16-32 KiB block
    +1.5 MiB    500 KiB    2.0 MiB      +1,500      entry
    -100 KiB    300 KiB    200 KiB        -100  [stack of thread 9]
    -100 KiB    300 KiB    200 KiB        -100    job
    +1.4 MiB    1.8 MiB    3.2 MiB      +1,400  total
`
	if !strings.HasSuffix(text.String(), want) {
		t.Errorf("got\n%s", text.String())
	}
	if first := result.Rows[0]; first.Frames[0].Function != "entry" || first.Change() != 1500*1024 || result.Total.Change() != 1400*1024+12288 {
		t.Errorf("the first row is %v, with %v of %v", first.Functions(), first.Change(), result.Total.Change())
	}
	if err := result.WriteProfile(new(bytes.Buffer)); err != nil {
		t.Error(err)
	}
}
