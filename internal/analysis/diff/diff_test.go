package diff

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
	"github.com/allocprof/allocprof/internal/ui/report"
)

const mib = 1 << 20

type run struct {
	*testheap.Heap
	t *testing.T
	p *aggregate.Process
}

func newRun(t *testing.T) run {
	h := testheap.New(aggregate.Options{Interval: 4096})
	return run{h, t, h.Start(aggregate.ProcessInfo{PID: 1, Comm: "app"})}
}

func (r run) reread(write func(io.Writer) error) *model.Profile {
	r.t.Helper()
	var file bytes.Buffer
	if err := write(&file); err != nil {
		r.t.Fatal(err)
	}
	saved, err := exporter.Read(&file)
	if err != nil {
		r.t.Fatal(err)
	}
	return report.FromSaved(string(saved.Kind), saved)
}

// take returns a snapshot file and a plain profile, a minute on.
func (r run) take(since ...*aggregate.Cursor) (snapshot, plain *model.Profile) {
	r.Advance(time.Minute)
	taken := r.Snapshot(aggregate.SnapshotOptions{Blocks: true, Since: append(since, nil)[0]})
	options := exporter.ProfileOptions{Names: r, Health: new(r.Health()), Details: true}
	return r.reread(func(w io.Writer) error { return exporter.WriteBlocks(w, taken, options) }),
		r.reread(func(w io.Writer) error { return exporter.WriteProfile(w, taken, options) })
}

func compare(t *testing.T, a, b *model.Profile) *Result {
	t.Helper()
	result, err := Compare(a, b, model.Live)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// table returns the table after its two lines about the files, with single spaces.
func table(r *Result, top int) string {
	var text strings.Builder
	r.WriteTable(&text, Layout{Top: top})
	var lines []string
	for line := range strings.Lines(text.String()) {
		lines = append(lines, strings.Join(strings.Fields(line), " "))
	}
	return strings.Join(lines[2:], "\n")
}

func example(t *testing.T) (r run, snapshots, plain [2]*model.Profile) {
	r = newRun(t)
	r.Alloc(r.p, 3*mib, "item")
	replaced, buffer := r.Alloc(r.p, 5*mib, "item"), r.Alloc(r.p, mib, "buffer_new")
	r.Alloc(r.p, 2*mib, "steady")
	snapshots[0], plain[0] = r.take()
	r.p.Free(replaced, time.Time{})
	r.Alloc(r.p, 5*mib, "item")
	r.Sample(r.p, aggregate.Allocation{Size: 64 * mib, Probability: 1, MovedFrom: buffer}, "buffer_resize")
	r.Sample(r.p, aggregate.Allocation{Size: 64, Probability: 1. / 64}, "rare")
	snapshots[1], plain[1] = r.take()
	return r, snapshots, plain
}

func TestByBlock(t *testing.T) {
	r, snapshots, _ := example(t)
	result := compare(t, snapshots[0], snapshots[1])
	const want = `Compared block by block, 1m0s apart.

CHANGE 95% ADDED FREED KEPT RESIZED STACK
+64 MiB exact 0 B 0 B 64 MiB +64 MiB buffer_resize app.c:5 < main
-1.0 MiB exact 0 B 0 B 0 B -1.0 MiB buffer_new app.c:3 < main
~ +4.0 KiB ±7.8 KiB 4.0 KiB 0 B 0 B 0 B rare app.c:6 < main
0 B exact 5.0 MiB 5.0 MiB 3.0 MiB 0 B item app.c:1 < main
+63 MiB ±7.8 KiB 5.0 MiB 5.0 MiB 69 MiB +63 MiB total

~ marks a change within sampling noise; a smaller -interval narrows it.`
	if got := table(result, 0); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
	if got := table(result, 1); !strings.HasSuffix(got, "not shown: 3. -top 0 shows them all.") {
		t.Errorf("the top one is\n%s", got)
	}
	if got := table(compare(t, snapshots[1], snapshots[1]), 0); !strings.HasSuffix(got, "Nothing changed.") {
		t.Errorf("a file against itself gives\n%s", got)
	}

	if total := r.reread(result.WriteProfile).Total().Changed; total.Bytes != result.Total.Change() || total.Variance != result.Total.Changed.Variance {
		t.Errorf("the file's change is %+v, want %+v", total, result.Total.Changed)
	}
	var written bytes.Buffer
	result.WriteProfile(&written)
	file, err := exporter.Read(&written)
	if err != nil {
		t.Fatal(err)
	}
	for figure, want := range map[string]int64{
		"added_space item": 5 * mib, "freed_space item": 5 * mib, "kept_space item": 3 * mib, "kept_objects steady": 1,
		"added_objects buffer_resize": 0, "kept_space buffer_resize": 64 * mib, "freed_space buffer_new": 0, "added_objects rare": 64,
		"change_space buffer_new": -mib,
	} {
		sampleType, leaf, _ := strings.Cut(figure, " ")
		if got := testheap.Total(file.Profile, sampleType, leaf); got != want {
			t.Errorf("%s is %d, want %d", figure, got, want)
		}
	}

	var text bytes.Buffer
	var document struct {
		By     string
		Stacks []jsonRow
	}
	result.WriteJSON(&text)
	if json.Unmarshal(text.Bytes(), &document); document.By != "block" || len(document.Stacks) != 5 {
		t.Fatalf("the JSON is %s", &text)
	}
	for _, row := range document.Stacks {
		if row.Change != row.Added.Bytes-row.Freed.Bytes+row.Resized || row.After.Bytes != row.Added.Bytes+row.Kept.Bytes || row.Noise != (row.Functions[0] == "rare") {
			t.Errorf("%+v does not add up", row)
		}
	}
}

func TestByStack(t *testing.T) {
	_, snapshots, plain := example(t)
	rebuilt := newRun(t)
	rebuilt.File.ID = "another build"
	rebuilt.p.Update(aggregate.ProcessInfo{PID: 9, Comm: "app-v2"})
	rebuilt.Report.Drops = map[string]uint64{"ring_full": 4}
	rebuilt.Alloc(rebuilt.p, 6*mib, "item")
	other, _ := rebuilt.take()
	for _, c := range []struct {
		a, b *model.Profile
		want []string
	}{
		{plain[0], plain[1], []string{"a plain profile has no block IDs", "KEPT ALLOCATED", "\n0 B exact 0 B 0 B 8.0 MiB +5.0 MiB item"}},
		{plain[0], snapshots[1], []string{"a plain profile has no block IDs", "KEPT STACK", "\n+64 MiB exact 64 MiB 0 B 0 B buffer_resize", "rare app.c:6 < main\n+63 MiB"}},
		{snapshots[1], other, []string{"of different runs", "dropped events (4)", "\n-2.0 MiB exact 0 B 2.0 MiB 6.0 MiB item"}},
	} {
		for _, want := range c.want {
			if got := table(compare(t, c.a, c.b), 0); !strings.Contains(got, want) {
				t.Errorf("no %q in\n%s", want, got)
			}
		}
	}
}

func TestAnExitIsNoFree(t *testing.T) {
	r, snapshots, plain := example(t)
	r.p.Exit()
	r.Alloc(r.Start(aggregate.ProcessInfo{PID: 2, Comm: "next"}), mib, "item")
	laterSnapshot, laterPlain := r.take()
	for _, result := range []*Result{compare(t, snapshots[0], laterSnapshot), compare(t, plain[0], laterPlain)} {
		if got := table(result, 0); !strings.Contains(got, "app (1) exited, and held 11 MiB before") || result.Total.Change() != mib {
			t.Errorf("got\n%s", got)
		}
	}
}

func TestAProcessThatFreesEverythingHasNotExited(t *testing.T) {
	r := newRun(t)
	block := r.Alloc(r.p, mib, "item")
	before, _ := r.take()
	r.p.Free(block, time.Time{})
	after, _ := r.take()
	if result := compare(t, before, after); result.Total.Change() != -mib {
		t.Errorf("got\n%s", table(result, 0))
	}
}

func TestACallThatMovedIsOneRow(t *testing.T) {
	// A function's line is its rank among those that the run has named.
	build := func(shift int, bytes uint64, caller string) *model.Profile {
		r := newRun(t)
		for i := range shift {
			r.p.Free(r.Alloc(r.p, 1, fmt.Sprint("unused", i)), time.Time{})
		}
		r.Alloc(r.p, 100*mib, "steady", caller)
		r.Alloc(r.p, bytes, "grows")
		snapshot, _ := r.take()
		return snapshot
	}
	result := compare(t, build(0, 10*mib, "old_caller"), build(3, 15*mib, "new_caller"))
	if groups := result.Groups(); len(groups) != 1 || groups[0].Key.Function != "grows" || groups[0].Change() != 5*mib {
		t.Errorf("got\n%s", table(result, 0))
	}
	if groups := model.Top(newRun(t).reread(result.WriteProfile).Groups(), model.Changed.Bytes); len(groups) != 1 {
		t.Errorf("the file has %d rows that changed", len(groups))
	}
}

func TestRowsOpenToTheirPathsAndThreads(t *testing.T) {
	r := newRun(t)
	before, _ := r.take()
	r.Sample(r.p, aggregate.Allocation{Size: 3 * mib, Probability: 1, Thread: "io"}, "xmalloc", "leak", "a")
	r.Sample(r.p, aggregate.Allocation{Size: mib, Probability: 1, Thread: "pool-1"}, "leak", "b")
	r.Sample(r.p, aggregate.Allocation{Size: mib, Probability: 1, Thread: "pool-2"}, "leak", "b")
	after, _ := r.take()
	var opened strings.Builder
	compare(t, before, after).WriteTable(&opened, Layout{Paths: 5, Frames: 2})
	split, err := CompareBy(before, after, nil, true)
	if err != nil {
		t.Fatal(err)
	}
	got := strings.Join(strings.Fields(opened.String()+table(split, 0)), " ")
	for _, want := range []string{
		"+5.0 MiB exact 5.0 MiB 0 B 0 B leak app.c:2 < a (2 paths) +3.0 MiB exact 3.0 MiB 0 B 0 B leak app.c:2 < a, in xmalloc",
		"+2.0 MiB exact 2.0 MiB 0 B 0 B [pool-*] leak app.c:2 < b",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in %s", want, got)
		}
	}
}

// Each stack has a large base that stays, and replaces other blocks at an equal total.
func TestNoiseIsMarkedAtItsRate(t *testing.T) {
	const stacks, probability = 400, 0.05
	r, random := newRun(t), rand.New(rand.NewPCG(3, 4))
	allocate := func(function string, count int) (keys []aggregate.BlockKey) {
		for range count {
			if random.Float64() < probability {
				keys = append(keys, r.Sample(r.p, aggregate.Allocation{Size: 200, Probability: probability}, function))
			}
		}
		return keys
	}
	var replaced []aggregate.BlockKey
	for i := range stacks {
		allocate(fmt.Sprint("f", i), 1000)
		replaced = append(replaced, allocate(fmt.Sprint("f", i), 400)...)
	}
	allocate("leak", 100000)
	firstSnapshot, firstPlain := r.take()
	for _, key := range replaced {
		r.p.Free(key, time.Time{})
	}
	for i := range stacks {
		allocate(fmt.Sprint("f", i), 400)
	}
	// Against the noise of its whole base, this growth would not show.
	allocate("leak", 1000)
	secondSnapshot, secondPlain := r.take()
	for _, result := range []*Result{compare(t, firstSnapshot, secondSnapshot), compare(t, firstPlain, secondPlain)} {
		unmarked := 0
		for _, row := range result.Rows {
			if row.Functions()[0] == "leak" && row.Noise() {
				t.Errorf("the leak counts as noise: %v ± %v", row.Change(), row.Margin())
			} else if !row.Noise() {
				unmarked++
			}
		}
		// 5% of 400 is 20, with a standard deviation of 4.4.
		if unmarked < 7 || unmarked > 35 {
			t.Errorf("%d of %d unchanged stacks are not marked as noise", unmarked, stacks)
		}
	}
}

func TestFaults(t *testing.T) {
	r, snapshots, plain := example(t)
	_, delta := r.take(new(aggregate.Cursor))
	_, holders := r.take()
	holders.Kind = model.KindRetainers
	for want, files := range map[string][2]*model.Profile{
		"swapped: the second was taken 1m0s before": {snapshots[1], snapshots[0]},
		"swapped":           {plain[1], plain[0]},
		"is a diff already": {snapshots[0], r.reread(compare(t, snapshots[0], snapshots[1]).WriteProfile)},
		"is a delta":        {plain[0], delta},
		"retainers":         {plain[0], holders},
	} {
		if _, err := Compare(files[0], files[1], model.Live); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestTheTableSkipsWrappers(t *testing.T) {
	r := newRun(t)
	before, _ := r.take()
	r.Alloc(r.p, mib, "xmalloc", "std::vector<int>::push_back", "owner", "b", "c", "d")
	after, _ := r.take()
	if got := table(compare(t, before, after), 0); !strings.Contains(got, "0 B owner app.c:3 < b < c\n") {
		t.Errorf("got\n%s", got)
	}
}

// Older files give one ID to stacks that differ only in generated code.
func TestStacksThatShareAnIDStayApart(t *testing.T) {
	r := newRun(t)
	_, before := r.take()
	r.Alloc(r.p, 1, "one")
	r.Alloc(r.p, 2, "two")
	_, after := r.take()
	for _, row := range after.Rows {
		row.Site.Stack.ID = 1
	}
	if rows := compare(t, before, after).Rows; len(rows) != 2 || rows[0].Functions()[0] != "two" || rows[0].Change() != 2 {
		t.Errorf("got %+v", rows)
	}
}

func TestLowCoverageIsNoted(t *testing.T) {
	r := newRun(t)
	r.Alloc(r.p, 1, "f")
	_, before := r.take()
	r.p.Cover(time.Minute, 2*time.Minute)
	_, after := r.take()
	if got := table(compare(t, before, after), 0); strings.Count(got, "50.0% of the processes' time was sampled") != 1 {
		t.Errorf("got %s", got)
	}
}
