package ui

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/analysis/diff"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
	"github.com/allocprof/allocprof/internal/ui/web"
)

const seeds, last = 2, seconds - 1

var choices = []choice{{measure: "live"}, {measure: "allocated"}, {measure: "live", pid: 2}, {measure: "live", thread: "io"}}

// disagreement says where a view's lines first differ from the true ones. Only a summary may stop short.
func disagreement(view string, got, want []line) string {
	if strings.HasPrefix(view, "summary") {
		want = want[:1+5]
	}
	if len(got) > 0 && got[0].margin == "" {
		want = withoutMargins(slices.Clone(want))
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			return fmt.Sprintf("line %d is %v, want %v", i, got[i], want[i])
		}
	}
	if len(got) != len(want) {
		return fmt.Sprintf("it has %d lines, want %d", len(got), len(want))
	}
	return ""
}

func agree(t *testing.T, what string, views map[string][]line, want []line) {
	t.Helper()
	for view, got := range views {
		if fault := disagreement(view, got, want); fault != "" {
			t.Errorf("%s, in the %s: %s", what, view, fault)
		}
	}
}

// viewsOf returns a reader of every view of a run at its end.
func viewsOf(t *testing.T, run *reporttest.Run, path string) func(choice) map[string][]line {
	file := must(report.Open(path))[0]
	saved := savePage(file)
	return func(c choice) map[string][]line {
		views := map[string][]line{
			"summary":           readSummary(model.Take(run), c),
			"summary of a file": readSummary(file, c),
			"page":              readPage(t, web.Handler(run), "page", c.query(), c.measure),
			"page of a file":    readPage(t, web.FileHandler([]*model.Profile{file}), "page", c.query(), c.measure),
			"saved page":        saved.read("page", "0", c),
			"pprof file":        readPprof(path, c),
		}
		if c.measure == "live" && c.pid == 0 {
			views["terminal"] = readTerminal(run, c)
		}
		if c.pid == 0 && c.thread == "" {
			views["metrics"] = readMetrics(run, run, c)
		}
		return views
	}
}

func TestViewsAgree(t *testing.T) {
	for seed := range uint64(seeds) {
		w := play(t, reporttest.New(), seed)
		read := viewsOf(t, w.Run, w.files[last])
		for _, c := range choices {
			agree(t, fmt.Sprintf("seed %d, %+v", seed, c), read(c), ranked(w.sums(c, last, last), false))
		}
	}
}

func fileOf(result *diff.Result) *model.Profile {
	return report.FromSaved("diff.pb.gz", must(exporter.Read(strings.NewReader(written(result.WriteProfile)))))
}

// changesOf reads every view of the change between two files. The first result is diff's own.
func changesOf(t *testing.T, c choice, saved savedPage, files []*model.Profile) ([]line, map[string][]line) {
	result := must(diff.Compare(c.of(files[0]), c.of(files[1]), model.Live))
	return readDiff(result), map[string][]line{
		"page of two files":       readPage(t, web.FileHandler(files), "change", c.query("measure", "live", "from", files[0].File, "to", files[1].File), ""),
		"saved page of two files": saved.read("change", "", c, "live", files[0].File, files[1].File),
		"page of the diff's file": readPage(t, web.FileHandler([]*model.Profile{fileOf(result)}), "page", nil, "change"),
	}
}

func TestChangesWithinARunAgree(t *testing.T) {
	exits := 0
	for seed := range uint64(seeds) {
		random := rand.New(rand.NewPCG(seed, 2))
		from := random.IntN(last / 2)
		to := last/2 + random.IntN(last/2+2)
		w := play(t, reporttest.New(), seed, from, to)
		for _, second := range w.exits {
			if from < second && second <= to {
				exits++
			}
		}
		files, final := must(report.Open(w.files[from], w.files[to])), must(report.Open(w.files[last]))
		saved := savePage(files...)
		for _, c := range slices.Delete(slices.Clone(choices), 1, 2) {
			what := fmt.Sprintf("seed %d, %+v, seconds %d to %d", seed, c, from, to)
			want, views := changesOf(t, c, saved, files)
			agree(t, what, map[string][]line{"diff": withoutMargins(slices.Clone(want))}, ranked(minus(w.sums(c, to, to), w.sums(c, from, to)), true))

			id := func(second int) string { return strconv.FormatInt(w.times[second].UnixMicro(), 10) }
			query := c.query("measure", "live", "from", id(from), "to", id(to))
			views["page"] = readPage(t, web.Handler(w.Run), "change", query, "")
			views["page of the last file"] = readPage(t, web.FileHandler(final), "change", query, "")
			agree(t, what, views, want)
		}
	}
	if exits == 0 {
		t.Error("no process exits between the moments of any seed")
	}
}

func TestChangesBetweenBuildsAgree(t *testing.T) {
	for seed := range uint64(seeds) {
		before, after := play(t, reporttest.New(), seed), play(t, reporttest.Rebuilt(), seed+seeds)
		files := must(report.Open(before.files[last], after.files[last]))
		saved := savePage(files...)
		for _, c := range []choice{{measure: "live"}, {measure: "live", thread: "io"}} {
			table, views := changesOf(t, c, saved, files)
			views["diff"] = table
			agree(t, fmt.Sprintf("seed %d, %+v", seed, c), views, ranked(minus(after.sums(c, last, last), before.sums(c, last, last)), true))
		}
	}
}

func TestTheTextOfADiffsFileClaimsNoMoreThanDiff(t *testing.T) {
	run := reporttest.New()
	p := run.Start(1, "mapper")
	var paths []string
	for range 2 {
		run.Alloc(p, 64, "keep", "main")
		run.Touch(p, 16, aggregate.AnonMemory, "map_segment", "main")
		run.Tick()
		paths = append(paths, run.Save(t, "mapper.pb.gz"))
	}
	files := must(report.Open(paths...))
	for _, measure := range []*model.Measure{model.Peak, model.Resident} {
		var out strings.Builder
		report.WriteText(&out, fileOf(must(diff.Compare(files[0], files[1], measure))))
		text := out.String()
		if !strings.HasPrefix(text, "Change in "+measure.Name+" bytes of ") || strings.Contains(text, " block") == measure.OfPages {
			t.Errorf("it does not read as a change in %s bytes:\n%s", measure.Name, text)
		}
		if !strings.Contains(text, "by added bytes") || regexp.MustCompile(`(?m)^  (added|freed|kept) .*±|±.*%  #`).MatchString(text) {
			t.Errorf("only the change should have an interval:\n%s", text)
		}
	}
}

// One block more in what a view is given must be noticed, whichever view it is.
func TestAViewThatDisagreesIsNoticed(t *testing.T) {
	w, c := play(t, reporttest.New(), 0), choices[0]
	truth := ranked(w.sums(c, last, last), false)
	w.Sample(w.Start(99, "worker"), aggregate.Allocation{Size: 1 << 20}, truth[3].function, "route_0", "main")
	for view, got := range viewsOf(t, w.Run, w.Save(t, "wrong.pb.gz"))(c) {
		if disagreement(view, got, truth) == "" {
			t.Errorf("the %s passes", view)
		}
	}
}
