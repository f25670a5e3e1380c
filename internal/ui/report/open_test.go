package report

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

// save writes a profile with a sample for each function.
func save(t *testing.T, p *profile.Profile, kinds []string, values map[string][]int64) string {
	t.Helper()
	for _, kind := range kinds {
		p.SampleType = append(p.SampleType, &profile.ValueType{Type: kind, Unit: "bytes"})
	}
	for name, value := range values {
		function := &profile.Function{ID: uint64(len(p.Function) + 1), Name: name}
		location := &profile.Location{ID: function.ID, Line: []profile.Line{{Function: function}}}
		p.Function, p.Location = append(p.Function, function), append(p.Location, location)
		p.Sample = append(p.Sample, &profile.Sample{Location: []*profile.Location{location}, Value: value})
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "file.pb.gz"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if err := p.Write(file); err != nil {
		t.Fatal(err)
	}
	return file.Name()
}

func open(t *testing.T, paths ...string) []*model.Profile {
	t.Helper()
	reports, err := Open(paths...)
	if err != nil {
		t.Fatal(err)
	}
	return reports
}

func TestSavedProfileIsTheRun(t *testing.T) {
	run := reporttest.Shop()
	live, saved := model.Take(run), open(t, run.Save(t, "shop.pb.gz"))[0]
	for _, measure := range live.Measures {
		if got, want := folded(t, saved, measure.Name), folded(t, live, measure.Name); got != want || got == "" {
			t.Errorf("%s is %q, want %q", measure.Name, got, want)
		}
	}
	if saved.Running() || saved.Title() != "shop (100)" || len(model.Suspects(saved.Groups())) != 1 || len(saved.History) != 60 {
		t.Errorf("%s has %d suspects and %d moments", saved.Title(), len(model.Suspects(saved.Groups())), len(saved.History))
	}
}

func TestDiffAndRetainerFiles(t *testing.T) {
	reports := open(t,
		save(t, &profile.Profile{}, []string{"added_space", "freed_space", "kept_space"}, map[string][]int64{"a": {5, 0, 7}, "b": {0, 3, 0}}),
		save(t, &profile.Profile{Comments: []string{"allocprof: kind=retainers"}}, []string{"inuse_objects", "inuse_space"}, map[string][]int64{"cache": {1, 9}}))
	diff, retainers := reports[0], reports[1]
	if got := folded(t, diff, "added") + folded(t, diff, "freed") + folded(t, diff, "kept"); got != "a 5\nb 3\na 7\n" {
		t.Errorf("the diff has %q", got)
	}
	if got := folded(t, retainers, "retained"); retainers.Kind != model.KindRetainers || got != "cache 9\n" {
		t.Errorf("the %s has %q", retainers.Kind, got)
	}
	if _, err := diff.Measure("peak"); err == nil {
		t.Error("a diff has a peak")
	}
}

func TestFilesMakeATimeline(t *testing.T) {
	later := save(t, &profile.Profile{TimeNanos: 2e9}, []string{"inuse_space"}, map[string][]int64{"leak": {30}, "new": {1}})
	earlier := save(t, &profile.Profile{TimeNanos: 1e9}, []string{"inuse_space"}, map[string][]int64{"leak": {10}})
	got := ""
	for _, series := range model.TimelineOf(open(t, earlier, later), model.Live, 5).Series {
		got += fmt.Sprintln(series.Row.Frames[0].Function, series.Bytes[0], series.Bytes[1])
	}
	if got != "leak 10 30\nnew 0 1\n" {
		t.Errorf("got %q", got)
	}
}
