package tui

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

var namedKeys = map[string]rune{"up": tea.KeyUp, "down": tea.KeyDown, "enter": tea.KeyEnter, "esc": tea.KeyEscape,
	"backspace": tea.KeyBackspace, "end": tea.KeyEnd, "pgdown": tea.KeyPgDown}

func show(run *reporttest.Run, options Options) *screen {
	m := newScreen(run, options)
	m.Update(tea.WindowSizeMsg{Width: 80, Height: 24})
	m.Update(reading{report: model.Take(run)})
	return m
}

// hit presses keys, and returns the command of the last.
func (m *screen) hit(keys ...string) (cmd tea.Cmd) {
	for _, key := range keys {
		press := tea.KeyPressMsg{Code: rune(key[0]), Text: key}
		if code, named := namedKeys[key]; named {
			press = tea.KeyPressMsg{Code: code}
		}
		_, cmd = m.Update(press)
	}
	return cmd
}

func (m *screen) expect(t *testing.T, line int, texts ...string) {
	t.Helper()
	screen := ansi.Strip(m.View().Content)
	for _, text := range texts {
		if !strings.Contains(strings.Split(screen, "\n")[line], text) {
			t.Fatalf("line %d lacks %q:\n%s", line, text, screen)
		}
	}
}

// The lines of an 80x24 screen.
const titleLine, totalsLine, firstRow, ruleLine, messageLine = 0, 1, 3, 12, 22

func TestFirstScreenShowsTheLeak(t *testing.T) {
	m := show(reporttest.Shop(), Options{})
	m.expect(t, titleLine, "shop (100)", "cost 0.4% · 0 drops")
	m.expect(t, totalsLine, "live 34 MiB ± 1.9 MiB", "peak 107 MiB", "█")
	m.expect(t, firstRow, "30 MiB ± 1.9 MiB", "LEAK? remember_order")
	m.expect(t, ruleLine, "Leak suspect")
	m.expect(t, ruleLine+2, "remember_order  shop.c:40")
}

func TestAccountComesFirstAndPagesAreAKeyAway(t *testing.T) {
	m := show(reporttest.Mapper(), Options{})
	m.expect(t, 1, "RSS 161 MiB, +61 MiB", "other anonymous +60 MiB")
	m.expect(t, 2, "RSS grew by 61 MiB outside any known allocator")
	below := len(m.accountLines())
	m.expect(t, firstRow+below, "read_config")
	m.hit("m")
	m.expect(t, firstRow+below, "90 MiB", "[before attach]")
	m.expect(t, firstRow+below+1, "60 MiB", "anon", "LEAK? map_segment")
	m.hit("down", "down")
	if screen := ansi.Strip(m.View().Content); !strings.Contains(screen, "first touched by") {
		t.Errorf("an allocator's pages do not say how they got their stack:\n%s", screen)
	}
}

func TestSortAndFilter(t *testing.T) {
	m := show(reporttest.Shop(), Options{})
	m.hit("s", "s")
	m.expect(t, firstRow, "render_reply")
	if m.hit("/", "C", "a", "c", "q") != nil {
		t.Error("q quits while a filter is typed")
	}
	m.expect(t, firstRow+1, "Nothing matches")
	m.hit("backspace", "enter")
	m.expect(t, firstRow, "cache_page")
	m.hit("esc")
	m.expect(t, firstRow, "render_reply")
}

func TestSelectionFollowsItsStack(t *testing.T) {
	run := reporttest.Shop()
	m := show(run, Options{})
	m.hit("down")
	run.Alloc(run.Start(101, "late"), 1<<30, "newcomer")
	m.Update(reading{report: model.Take(run)})
	m.expect(t, firstRow, "newcomer")
	m.expect(t, ruleLine+1, "cache_page")
}

func TestProcesses(t *testing.T) {
	run := reporttest.Shop()
	run.Alloc(run.Start(101, "small"), 1<<20, "other_function")
	m := show(run, Options{ByProcess: true})
	m.expect(t, firstRow, "LEAK? shop (100)", "uprobe", "0.4%", "100.0%")
	m.hit("down", "enter")
	m.expect(t, titleLine, "small (101)")
	m.expect(t, totalsLine, "live 1.0 MiB", "peak 1.0 MiB")
	m.expect(t, firstRow, "other_function")
	m.hit("esc")
	m.expect(t, firstRow, "shop (100)")
}

func TestSave(t *testing.T) {
	var failure error
	m := show(reporttest.Shop(), Options{Save: func() (string, error) { return "shop.pb.gz", failure }})
	m.Update(m.hit("w")())
	m.expect(t, messageLine, "Saved shop.pb.gz")
	failure = errors.New("the disk is full")
	m.Update(m.hit("w")())
	m.expect(t, messageLine, "the disk is full")
}

func deepAndHostile() *reporttest.Run {
	run := reporttest.Shop()
	process := run.Start(101, reporttest.Hostile)
	functions := []string{reporttest.Hostile, "宽的名字" + strings.Repeat("長", 60)}
	for i := range 100 {
		functions = append(functions, fmt.Sprint("caller_", i))
		run.Alloc(process, uint64(i+1)<<20, functions...)
	}
	run.Sampler.Targets = append(run.Sampler.Targets, aggregate.Target{Skipped: reporttest.Hostile})
	return run
}

func TestDeepStackScrolls(t *testing.T) {
	m := show(deepAndHostile(), Options{})
	m.expect(t, messageLine-1, "94 more")
	m.hit("enter", "enter", "end")
	m.expect(t, messageLine-1, "101  caller_99")
}

func TestAnyKeysAtAnySizeStayOnScreen(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	keys := []string{"up", "down", "enter", "esc", "backspace", "end", "pgdown", "s", "p", "t", "T", "/", "c", "g"}
	m := show(deepAndHostile(), Options{})
	m.Update(message(reporttest.Hostile))
	for range 1500 {
		screen := m.View().Content
		lines := strings.Split(screen, "\n")
		if len(lines) != max(m.height, 1) || strings.Contains(screen, "\x1b]") || strings.Contains(screen, "\x1b[2J") {
			t.Fatalf("at %dx%d: %q", m.width, m.height, screen)
		}
		for _, line := range lines {
			if ansi.StringWidth(line) > m.width {
				t.Fatalf("wider than %d: %q", m.width, line)
			}
		}
		m.hit(keys[random.IntN(len(keys))])
		if random.IntN(5) == 0 {
			m.Update(tea.WindowSizeMsg{Width: random.IntN(130), Height: random.IntN(40)})
		}
	}
}

func TestSparklineGoesByTime(t *testing.T) {
	var history model.Timeline
	for _, second := range []int64{0, 30, 68, 69, 70} {
		history.Times = append(history.Times, time.Unix(second, 0))
		history.Total = append(history.Total, float64(second))
	}
	if got := sparkline(history, nil, 5); got != "▁▁▄▄█" {
		t.Errorf("got %s", got)
	}
}

func TestAnExitIsMarkedAndKeepsItsCost(t *testing.T) {
	run := reporttest.New()
	stays, leaves := run.Start(1, "stays"), run.Start(2, "leaves")
	run.Alloc(stays, 1<<20, "keep")
	run.Alloc(leaves, 6<<20, "hold")
	run.Tick()
	run.Tick()
	leaves.Charge(60 * time.Millisecond)
	leaves.Exit()
	run.Sampler.Targets = run.Sampler.Targets[:1]
	run.Tick()
	run.Tick()
	m := show(run, Options{ByProcess: true})
	m.expect(t, totalsLine, "██×▂")
	m.expect(t, firstRow+1, "leaves (2)", "exited", "3.0%")
}

func TestARowOpensToItsPaths(t *testing.T) {
	m := show(reporttest.Tenants(), Options{})
	m.expect(t, firstRow, "16 MiB", "remember:20 ← 8 paths")
	m.expect(t, firstRow+1, "5.0 MiB", "load_config")
	m.hit("enter")
	m.expect(t, firstRow-1, "CALLERS of remember")
	m.expect(t, firstRow, "9.0 MiB", "← route_0:30 ← serve:40  via xmalloc")
	m.hit("esc")
	m.expect(t, firstRow, "16 MiB")
}

func TestThreads(t *testing.T) {
	m := show(reporttest.Tenants(), Options{})
	m.hit("T")
	m.expect(t, firstRow, "9.0 MiB", "billing", "remember")
	m.expect(t, firstRow+1, "7.0 MiB", "worker-*", "remember")
	m.hit("T", "t")
	m.expect(t, firstRow+1, "7.0 MiB", "worker-*")
	m.hit("down", "enter")
	m.expect(t, titleLine, "thread worker-* of shop (100)")
	m.expect(t, totalsLine, "live 7.0 MiB")
	m.expect(t, firstRow, "remember:20 ← 7 paths")
	m.hit("esc")
	m.expect(t, firstRow, "billing")
}
