package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp/kb"
	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

// These tests read figures off the page, served and saved, and hold them against the truth and against diff.

const changeCard = "#measure-change"

func certain(size uint64) aggregate.Allocation { return aggregate.Allocation{Size: size} }

// served runs steps on the page that `view` serves.
func (b *browser) served(t *testing.T, name string, files func(*testing.T) []string, steps func()) {
	t.Run(name, func(t *testing.T) {
		b.t = t
		b.visit(view(t, files(t)...))
		b.await("#measures", "B")
		steps()
	})
}

// bothWays runs them on the page that it saves too.
func (b *browser) bothWays(t *testing.T, name string, files func(*testing.T) []string, steps func()) {
	saved := filepath.Join(t.TempDir(), "report.html")
	b.served(t, name, func(t *testing.T) []string {
		paths := files(t)
		testenv.Run(t, allocprof(t), append([]string{"view", "-o", saved}, paths...)...)
		return paths
	}, func() {
		steps()
		b.visit("file://" + saved)
		b.await("#measures", "B")
		steps()
	})
}

func (b *browser) firstToLast() {
	b.t.Helper()
	b.click("#first-to-last")
	b.await(changeCard+`[aria-pressed="true"]`, "Change")
}

func (b *browser) choose(list, value string) {
	b.t.Helper()
	evaluate[bool](b, `{
		const list = document.getElementById("choose-%s");
		list.value = %q;
		list.dispatchEvent(new Event("change", {bubbles: true}));
	}`, list, value)
}

func (b *browser) wantRows(want int) {
	b.t.Helper()
	b.await("#table .heading", fmt.Sprintf("Stacks%d row", want))
}

// workers is a parent that holds 15 MiB, 20 workers that leak 10 MiB each, and one with an early spike.
func workers() *reporttest.Run {
	r := reporttest.New()
	r.Sample(r.Start(1, "parent"), certain(15*mib), "load_config", "main")
	calm := r.Start(2, "worker")
	calm.Free(r.Sample(calm, certain(3*mib), "warm_up", "main"), time.Time{})
	r.Sample(calm, certain(mib), "keep_cache", "main")
	var leaking []*aggregate.Process
	for i := range 20 {
		leaking = append(leaking, r.Start(10+i, "worker"))
	}
	for second := range 20 {
		for i, p := range leaking {
			r.Sample(p, aggregate.Allocation{Size: mib / 2, Thread: []string{"io", "pool-1", "pool-2", "pool-3"}[i%4]},
				"xmalloc", "keep_request", fmt.Sprint("route_", second%2), "main")
		}
		r.Tick()
	}
	return r
}

func TestPageGivesOneAnswer(t *testing.T) {
	t.Parallel()
	b := openBrowser(t)

	b.served(t, "stacks that never free only grow", func(t *testing.T) []string {
		r := reporttest.New()
		p := r.Start(1, "many")
		for i := range 200 {
			r.Sample(p, certain(uint64(8192+i)), fmt.Sprint("site_", i), "main")
		}
		r.Tick()
		for i := range 80 { // the smallest become the largest
			r.Sample(p, certain(1024), fmt.Sprint("site_", i), "main")
		}
		r.Tick()
		return []string{r.Save(t, "many.pb.gz")}
	}, func() {
		b.focus("#moment-from")
		b.press(kb.ArrowRight)
		b.await(changeCard, "+80 KiB")
		b.wantRows(80)
		if b.text("#flame .shrank") != "" {
			b.t.Error("a stack shrinks")
		}
	})

	b.served(t, "a small leak among snapshots of steady stacks, and an empty one last", func(t *testing.T) (paths []string) {
		r := reporttest.New()
		p := r.Start(1, "steady")
		for i := range 200 {
			r.Sample(p, certain(mib), fmt.Sprint("site_", i), "main")
		}
		for i := range 2 {
			r.Sample(p, certain(450<<10), "small_leak", "main")
			r.Tick()
			paths = append(paths, r.SaveBlocks(t, fmt.Sprint(i, ".pb.gz")))
		}
		p.Exit()
		r.Tick()
		return append(paths, r.SaveBlocks(t, "empty.pb.gz"))
	}, func() {
		b.await("#measure-live", "201 MiB")
		b.await("#exits", "steady (1) exited")
		b.focus("#moment-to")
		b.press(kb.ArrowLeft)
		b.await(firstRow, "small_leak")
		b.await(firstRow, "+450 KiB")
		b.wantRows(1)
	})

	b.served(t, "two builds, in files of one name", func(t *testing.T) (paths []string) {
		for i, r := range []*reporttest.Run{reporttest.New(), reporttest.Rebuilt()} {
			p := r.Start(1+i, "shop")
			r.Sample(p, certain(100*mib), "steady", "main")
			r.Sample(p, certain(uint64(10+5*i)*mib), "grows", "main")
			r.Tick()
			paths = append(paths, r.Save(t, "heap.pb.gz"))
		}
		return paths
	}, func() {
		if names := strings.Fields(evaluate[string](b, `[...document.querySelectorAll("#choose-file option")].map((o) => o.text).join(" ")`)); len(names) != 2 || names[0] == names[1] {
			b.t.Errorf("the files are called %q", names)
		}
		b.firstToLast()
		b.await(firstRow, "+5.0 MiB")
		b.wantRows(1)
	})

	var interval, diffFile string
	b.bothWays(t, "a change has diff's interval and mark", func(t *testing.T) []string {
		r := reporttest.New()
		p := r.Start(1, "noisy")
		var blocks []aggregate.BlockKey
		for range 2000 {
			blocks = append(blocks, r.Alloc(p, 64, "churn", "main"))
		}
		r.Tick()
		before := r.SaveBlocks(t, "before.pb.gz")
		for _, block := range blocks[:20] {
			p.Free(block, time.Time{})
		}
		for range 22 {
			r.Alloc(p, 64, "churn", "main")
		}
		r.Tick()
		after := r.SaveBlocks(t, "after.pb.gz")
		diffFile = filepath.Join(t.TempDir(), "diff.pb.gz")
		table := invoke(t, "diff", "-o", diffFile, before, after).stdout
		match := regexp.MustCompile(`~ \+128 KiB +±(\S+ \S+) .* total`).FindStringSubmatch(table)
		if match == nil {
			t.Fatal(table)
		}
		interval = "~ +128 KiB± " + match[1]
		return []string{diffFile, before, after}
	}, func() {
		b.firstToLast()
		b.await(changeCard, interval)
		b.await(firstRow, interval)
		b.choose("file", "0")
		b.await("#subject", "before.pb.gz → ")
		b.await("#subject", "after.pb.gz")
		b.await(changeCard, interval)
	})

	b.served(t, "a diff file in which a realloc grew", func(t *testing.T) []string {
		r := reporttest.New()
		p := r.Start(1, "buffer")
		block := r.Sample(p, certain(16*mib), "grow_buffer", "main")
		before := r.SaveBlocks(t, "before.pb.gz")
		r.Sample(p, aggregate.Allocation{Size: 64 * mib, MovedFrom: block}, "grow_buffer", "main")
		path := filepath.Join(t.TempDir(), "diff.pb.gz")
		testenv.Run(t, allocprof(t), "diff", "-o", path, before, r.SaveBlocks(t, "after.pb.gz"))
		return []string{path}
	}, func() { b.await(firstRow, "+48 MiB") })

	b.bothWays(t, "workers", func(t *testing.T) []string { return []string{workers().Save(t, "workers.pb.gz")} }, func() {
		b.await(firstRow, "keep_request")
		b.await(firstRow, "worker ×20200 MiB")
		b.await("#tab-suspects .badge", "1")
		b.click(firstRow)
		b.await("#table .inner", "← route_1 ← main")
		b.await("#table .inner", "100 MiB")

		b.click("#by-thread")
		b.await(firstRow, "pool-*150 MiB")
		b.choose("thread", "io")
		b.await("#measure-live", "50 MiB")
		b.choose("thread", "")
		b.await("#measure-live", "216 MiB")

		b.choose("pid", "2")
		b.await("#measure-peak", "3.0 MiB")
		b.await("#timeline .legend", "!keep_request")
		b.await("#tabs", "!Leak suspects")
		b.focus("#moment-from")
		b.press(kb.ArrowRight)
		b.await(changeCard, "Change0 B")
	})

	b.served(t, "an exit hides no growth", func(t *testing.T) []string {
		r := reporttest.New()
		big, growing := r.Start(1, "big"), r.Start(2, "growing")
		r.Sample(big, certain(100*mib), "hold", "main")
		for second := range 5 {
			if r.Sample(growing, certain(mib), "leak", "main"); second == 2 {
				big.Charge(30 * time.Millisecond)
				big.Exit()
			}
			r.Tick()
		}
		return []string{r.Save(t, "exit.pb.gz")}
	}, func() {
		b.await("#exits", "big (1) exited")
		b.focus("#moment-from")
		b.press(kb.ArrowRight)
		b.await(changeCard, "+4.0 MiB")
		b.await("#measure-notes", "big (1) exited, and held 100 MiB")
		b.click("#tab-processes")
		b.await("#processes", "1.5%exited")
	})

	b.served(t, "a real command leaks and ends", func(t *testing.T) []string {
		source, path := filepath.Join(t.TempDir(), "leak.c"), filepath.Join(t.TempDir(), "heap.pb.gz")
		os.WriteFile(source, []byte("#include <stdlib.h>\nvoid *volatile kept;\nint main(void) { for (int i = 0; i < 146; i++) kept = malloc(1 << 20); }"), 0o644)
		testenv.Run(t, allocprof(t), "-interval", "1", "-o", path, "--", testenv.Build(t, source))
		return []string{path}
	}, func() {
		b.firstToLast()
		b.await(changeCard, "+146 MiB")
		b.await("#timeline .legend", "!left at an exit")
	})

	b.served(t, "workers that run in turn", func(t *testing.T) []string {
		r := reporttest.New()
		for i := range 20 {
			p := r.Start(1+i, "job")
			r.Sample(p, certain(10*mib), "work", "main")
			r.Tick()
			p.Exit()
		}
		return []string{r.SaveFinal(t, "jobs.pb.gz")}
	}, func() {
		b.await("#measure-live", "Left at exit200 MiB")
		b.await("#measure-notes", "0 B is live")
		b.await("#measure-peak", "10 MiB")
		b.await("#timeline .legend", "left at an exit")
	})

	b.served(t, "a Go delta whose stacks differ by line", func(t *testing.T) []string {
		return []string{goDelta(t, map[int64]int64{10: -3 * mib, 20: 2 * mib, 30: mib})}
	}, func() {
		b.await(firstRow, "main.go:10")
		b.await(firstRow, "-3.0 MiB-3")
		b.await("#scope", "Another tool")
		b.focus(firstRow)
		b.press(kb.ArrowDown, kb.ArrowDown)
		b.await("#detail", "main.go:30")
		b.press("/", kb.Backspace, "shrinks")
		b.await("#matches", "1 stack matches: -3.0 MiB")
	})
}

// goDelta writes a profile as Go's /debug/pprof/heap?seconds=N does, with so many bytes at each line of one function.
func goDelta(t *testing.T, bytesAt map[int64]int64) string {
	p := &profile.Profile{DurationNanos: 1e9, SampleType: []*profile.ValueType{{Type: "inuse_objects", Unit: "count"}, {Type: "inuse_space", Unit: "bytes"}},
		Function: []*profile.Function{{ID: 1, Name: "main.fill", Filename: "/src/main.go"}, {ID: 2, Name: "main.shrinks", Filename: "/src/main.go"}}}
	for line, bytes := range bytesAt {
		location := &profile.Location{ID: uint64(line), Line: []profile.Line{{Function: p.Function[0], Line: line}}}
		if bytes < 0 {
			location.Line = append(location.Line, profile.Line{Function: p.Function[1], Line: 1})
		}
		p.Location, p.Sample = append(p.Location, location), append(p.Sample, &profile.Sample{Location: []*profile.Location{location}, Value: []int64{bytes / mib, bytes}})
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "delta.pb.gz"))
	if err == nil {
		defer file.Close()
		err = p.Write(file)
	}
	if err != nil {
		t.Fatal(err)
	}
	return file.Name()
}
