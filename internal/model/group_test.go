package model

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
)

func rowOf(process *Process, thread string, live float64, frames ...string) Row {
	return Row{Stack: stackOf(frames...), Process: process, Site: aggregate.Site{Thread: thread, Live: aggregate.Estimate{Bytes: live}}}
}

func named(pid int, comm string) *Process {
	return newProcess(aggregate.ProcessInfo{PID: pid, Comm: comm})
}

func TestWorkersAndPathsToOneLineAreOneRow(t *testing.T) {
	parent := named(1, "server")
	p := &Profile{Rows: []Row{rowOf(parent, "", 15, "load|a.c:3", "main"), rowOf(parent, "", -12, "keep|a.c:10", "main")}}
	for pid := range 20 {
		row := rowOf(named(2+pid, "worker"), "", 10, []string{"xmalloc", "xstrdup"}[pid%2], "keep|a.c:9", fmt.Sprint("route", pid%5))
		row.Suspect = &aggregate.Suspect{Grown: 8, Over: 1e9}
		p.Rows = append(p.Rows, row)
	}
	var got []string
	for _, g := range Top(p.Groups(), Live.Bytes) {
		got = append(got, fmt.Sprint(g.Head().Place(), " ", g.Live.Bytes, " in ", g.Process, " by ", len(g.Paths(Live.Bytes))))
	}
	if want := []string{"a.c:9 200 in worker ×20 by 10", "a.c:3 15 in server (1) by 1", "a.c:10 -12 in server (1) by 1"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if suspects := Suspects(p.Groups()); len(suspects) != 1 || suspects[0].Suspect.Rate() != 160 || p.Rows[2].Suspect.Grown != 8 {
		t.Errorf("the suspects are %+v", suspects)
	}
}

func TestMatchBuilds(t *testing.T) {
	for name, c := range map[string]struct{ before, after, want string }{
		"the function moved":      {"f|a.c:10 f|a.c:20", "f|a.c:20 f|a.c:30", "20 30 → 20 30"},
		"a line was put between":  {"f|a.c:10 f|a.c:20", "f|a.c:10 f|a.c:23", "10 23 → 10 23"},
		"a call is new":           {"f|a.c:10", "f|a.c:10 f|a.c:20", "10 → 10 20"},
		"moved, and a call added": {"f|a.c:10", "f|a.c:12 f|a.c:20", "0 → 0 0"},
		"another folder":          {"f|/1/a.c:10 f|/1/b.c:50", "f|/2/a.c:70 f|/2/b.c:5", "70 5 → 70 5"},
		"one has no source":       {"f||old", "f|a.c:10", "10 → 10"},
	} {
		var rows [2][]Row
		for side, frames := range []string{c.before, c.after} {
			for frame := range strings.FieldsSeq(frames) {
				rows[side] = append(rows[side], rowOf(nil, "", 1, frame))
			}
		}
		keyBefore, keyAfter := MatchBuilds(rows[0], rows[1])
		var got []string
		for _, row := range rows[0] {
			key := keyBefore(&row)
			if got = append(got, fmt.Sprint(key.Line)); !slices.ContainsFunc(rows[1], func(other Row) bool { return keyAfter(&other) == key }) {
				t.Errorf("%s: %v has no match", name, key)
			}
		}
		got = append(got, "→")
		for _, row := range rows[1] {
			got = append(got, fmt.Sprint(keyAfter(&row).Line))
		}
		if got := strings.Join(got, " "); got != c.want {
			t.Errorf("%s: got lines %s, want %s", name, got, c.want)
		}
	}
}

func TestThreadsAndPools(t *testing.T) {
	process := named(1, "app")
	p := &Profile{Processes: []*Process{process}}
	for i, thread := range []string{"", "python3", "io/9", "io/10", "io/poll"} {
		p.Rows = append(p.Rows, rowOf(process, thread, float64(int(1)<<i), "f"))
	}
	var got []string
	for _, g := range Top(p.Threads(), Live.Bytes) {
		got = append(got, fmt.Sprint(g.Key.Thread, " ", g.Live.Bytes))
	}
	if want := []string{"io/poll 16", "io/* 12", "python3 2", NoThread + " 1"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	for pattern, want := range map[string]float64{"io/*": 12, "io*": 28, "io/9": 4, NoThread: 1, "io": 0, "[": 0} {
		part, err := p.OnlyThread(pattern)
		if got := part.Total().Live.Bytes; got != want || (err != nil) != (want == 0) || err != nil && !strings.Contains(err.Error(), "io/*") {
			t.Errorf("%s has %v, want %v: %v", pattern, got, want, err)
		}
	}
}
