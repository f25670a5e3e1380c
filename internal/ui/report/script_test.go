package report

import (
	"bytes"
	"encoding/json"
	"math"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

func folded(t *testing.T, r *model.Profile, name string) string {
	t.Helper()
	measure, err := r.Measure(name)
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	if err := (Options{}).WriteFolded(&text, r, measure); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestFolded(t *testing.T) {
	want := "main;handle_request;remember_order;xmalloc 31457280\nmain;handle_request;cache_page 4194304\n"
	if got := folded(t, model.Take(reporttest.Shop()), ""); got != want {
		t.Errorf("got %q", got)
	}

	run := reporttest.New()
	run.Alloc(run.Start(1, "worker"), 1<<20, "new<[u8; 4]>\n", "main")
	run.Alloc(run.Start(2, "worker"), 1<<20, "new<[u8; 4]>\n", "main")
	if got, want := folded(t, model.Take(run), "allocated"), `worker;main;new<[u8, 4]>\n 2097152`+"\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestJSON(t *testing.T) {
	var text bytes.Buffer
	if err := (Options{}).WriteJSON(&text, model.Take(reporttest.Shop()), model.Live); err != nil {
		t.Fatal(err)
	}
	var got struct {
		Total  map[string]jsonEstimate
		Stacks []struct {
			Function        string
			Live            jsonEstimate
			Frames          []model.Frame
			Ages, Lifetimes map[string]float64
			Suspect         map[string]float64
		}
	}
	if err := json.Unmarshal(text.Bytes(), &got); err != nil || len(got.Stacks) != 4 {
		t.Fatalf("%v in %s", err, &text)
	}
	// 480 samples, each of half the interval and taken with probability 1/2.
	const size = reporttest.Interval / 2
	want := jsonEstimate{480 * 2 * size, 960, math.Round(1.96 * math.Sqrt(480*2*size*size))}
	leak := got.Stacks[0]
	if leak.Function != "remember_order" || leak.Live != want || leak.Frames[0].Function != "xmalloc" ||
		leak.Suspect["grown"] <= 0 || leak.Ages["<1m"] <= 0 {
		t.Errorf("the leak is %+v, want live %+v", leak, want)
	}
	if got.Stacks[1].Suspect != nil || got.Total["short_lived"].Bytes != 60*80*reporttest.Interval {
		t.Errorf("the cache is a suspect, or the churn is wrong: %s", &text)
	}
}
