package budget

import (
	"testing"
	"time"
)

type grower struct{ bytes float64 }

func (g *grower) Growth() float64 { return g.bytes }

func TestOnlyAFewOfEachFileAreListed(t *testing.T) {
	list, libc := Shortlist[*grower, string]{}, []string{"libc"}
	if found, _ := list.Place(&grower{}, libc, false); found {
		t.Error("on a large host, one that does not grow has a place")
	}
	var weakest *grower
	for i := range maxPerFile {
		weakest = &grower{float64(LeastGrowth * (maxPerFile - i))}
		if found, evicted := list.Place(weakest, libc, false); !found || evicted != nil {
			t.Fatalf("process %d has no free place", i)
		}
		list[weakest] = libc
	}
	if found, _ := list.Place(&grower{1.5 * LeastGrowth}, libc, true); found {
		t.Error("a near equal takes a place")
	}
	if found, evicted := list.Place(&grower{3 * LeastGrowth}, libc, false); !found || len(evicted) != 1 || evicted[0] != weakest {
		t.Errorf("a strong grower finds a place: %v, and evicts %v", found, evicted)
	}
	for i := len(list); i < maxListed; i++ {
		own, quiet := []string{string(rune(i))}, &grower{}
		if found, _ := list.Place(quiet, own, true); !found {
			t.Fatal("on a small host, another file has no place")
		}
		list[quiet] = own
	}
	if found, _ := list.Place(&grower{}, []string{"one more"}, true); found {
		t.Error("the host has no limit")
	}
}

func TestGrowthIsForgotten(t *testing.T) {
	var g Growth
	now := time.Unix(1000, 0)
	g.Observe(1<<30, now)
	if g.Observe(1<<30+2*LeastGrowth, now.Add(time.Second)); g.Bytes != 2*LeastGrowth {
		t.Errorf("it has grown by %v", g.Bytes)
	}
	if g.Observe(1<<30+2*LeastGrowth, now.Add(growthMemory+time.Second)); g.Bytes >= LeastGrowth {
		t.Errorf("long after, it has still grown by %v", g.Bytes)
	}
}
