package pages

import (
	"encoding/binary"
	"iter"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/loader"
)

var pageSize = uint64(os.Getpagesize())

// everyFourth selects the second page of each four.
type everyFourth struct{}

func (everyFourth) Stratum(address uint64) uint64 { return address / pageSize / 4 }

func (s everyFourth) Within(start, end uint64) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for page := (4*s.Stratum(start) + 1) * pageSize; page < end && (page < start || yield(page)); page += 4 * pageSize {
		}
	}
}

// kernel is an address space, and the model of it. A page's value is the number of the write that made it.
type kernel struct {
	*Table
	resident map[uint64]uint64
	owners   map[uint64]uint64
	reads    int
}

func newKernel(limit int) *kernel {
	k := &kernel{resident: map[uint64]uint64{}, owners: map[uint64]uint64{}}
	k.Table = NewTable(everyFourth{}, &Room{Limit: limit}, k)
	return k
}

func (k *kernel) AddPage(page aggregate.Page) { k.owners[page.Key] = page.Frames[0].Offset }
func (k *kernel) DropPage(key uint64)         { delete(k.owners, key) }

func (k *kernel) MovePage(_, _ uint64) {}

func (k *kernel) GetPage(key uint64) (aggregate.Page, bool) {
	owner, known := k.owners[key]
	return aggregate.Page{Frames: []aggregate.Frame{{Offset: owner}}}, known
}

func (k *kernel) ReadAt(entries []byte, offset int64) (int, error) {
	k.reads++
	clear(entries)
	for i := range len(entries) / 8 {
		if k.resident[(uint64(offset)/8+uint64(i))*pageSize] != 0 {
			binary.NativeEndian.PutUint64(entries[8*i:], present|exclusive)
		}
	}
	return len(entries), nil
}

func (k *kernel) tell(e loader.Pages, owner uint64) {
	k.Apply(&e, func() aggregate.Page { return aggregate.Page{Frames: []aggregate.Frame{{Offset: owner}}} })
}

func (k *kernel) write(address, owner uint64) {
	if k.resident[address] == 0 {
		if k.resident[address] = owner; k.isSelected(address) {
			k.tell(loader.Pages{Change: loader.PagesFresh, Start: address, End: address + pageSize, Probability: 0.25}, owner)
		}
	}
}

func (k *kernel) read() *Check {
	c := k.Begin(true)
	c.done = c.readFrom(k) == nil
	return c
}

func TestSampledPagesAreExactlyThoseThatAreStillResident(t *testing.T) {
	for seed := range uint64(50) {
		random, k := rand.New(rand.NewPCG(seed, 1)), newKernel(1<<20)
		sampled, pending := map[uint64]bool{}, k.read()
		for step := uint64(1); step < 2000; step++ {
			start, to, length := random.Uint64N(64)*pageSize, (100+random.Uint64N(64))*pageSize, (1+random.Uint64N(8))*pageSize
			if random.IntN(2) == 0 {
				start, to = to, start
			}
			switch action := random.IntN(10); action {
			default:
				sampled[step] = k.isSelected(start)
				k.write(start, step)
			case 0, 1: // given back, with or without an event
				for at := start; at < start+length; at += pageSize {
					delete(k.resident, at)
				}
				if action == 0 {
					k.tell(loader.Pages{Change: loader.PagesGone, Start: start, End: start + length}, 0)
				} else {
					pending.Finish()
					k.read().Finish()
					k.read().Finish() // of the pages whose move is now in doubt
				}
			case 2:
				for at := uint64(0); at < length; at += pageSize {
					k.resident[to+at], k.resident[start+at] = k.resident[start+at], 0
				}
				k.tell(loader.Pages{Change: loader.PagesMoved, Start: start, End: start + length, To: to, ToEnd: to + length}, 0)
			case 3: // a check that ends after other events
				pending.Finish()
				pending = k.read()
			}
		}
		k.read().Finish()
		want := map[uint64]bool{}
		for _, owner := range k.resident {
			if sampled[owner] {
				want[owner] = true
			}
		}
		for _, owner := range k.owners {
			if !want[owner] {
				t.Fatalf("seed %d: write %d is counted, but is not resident", seed, owner)
			}
		}
		if len(k.owners) != len(want) || len(want) == 0 || k.room.Used != len(want) {
			t.Fatalf("seed %d: %d pages are counted and %d take room, want %d", seed, len(k.owners), k.room.Used, len(want))
		}
	}
}

func TestPagesOutliveAMoveThatFailed(t *testing.T) {
	k := newKernel(10)
	k.write(pageSize, 1)
	k.tell(loader.Pages{Change: loader.PagesMoved, End: 4 * pageSize, To: 8 * pageSize, ToEnd: 16 * pageSize}, 0)
	k.read().Finish()
	if k.read().Finish(); len(k.owners) != 1 || k.Unchecked() != 0 {
		t.Errorf("%d pages are left, and %d are in doubt", len(k.owners), k.Unchecked())
	}
}

func TestPageThatWasThinnedOutGetsNoSecondChance(t *testing.T) {
	k := newKernel(10)
	k.tell(loader.Pages{Change: loader.PagesFresh, Start: pageSize, End: 2 * pageSize}, 1)
	k.tell(loader.Pages{Change: loader.PagesPresent, Start: pageSize, End: 2 * pageSize, Probability: 0.25}, 2)
	if len(k.owners) != 0 {
		t.Error("it is counted")
	}
}

func TestCopyReplacesTheSampleAtItsAddress(t *testing.T) {
	k := newKernel(10)
	k.write(pageSize, 1)
	k.tell(loader.Pages{Change: loader.PagesCopied, Start: pageSize, End: 2 * pageSize, Probability: 0.25}, 2)
	if owners := slices.Collect(maps.Values(k.owners)); !slices.Equal(owners, []uint64{2}) {
		t.Errorf("the owners are %v, expected only the copy's", owners)
	}
}

func TestFullTableRefusesAndATerabyteCostsOnlyItsSamples(t *testing.T) {
	k := newKernel(8)
	for i := range uint64(9) {
		k.write(i<<37+pageSize, 1)
	}
	if k.read().Finish(); k.reads != 8 || len(k.owners) != 8 || k.room.Refused != 1 {
		t.Errorf("%d reads, %d pages and %d refusals", k.reads, len(k.owners), k.room.Refused)
	}
	if k.tell(loader.Pages{Change: loader.PagesGone, End: 1 << 46}, 0); k.room.Used != 0 {
		t.Errorf("%d pages outlive their mapping", k.room.Used)
	}
}

func TestWhatCountsAsResident(t *testing.T) {
	for name, c := range map[string]struct {
		entry uint64
		record
		want bool
	}{
		"written":            {present | exclusive, record{}, true},
		"swapped":            {1 << 62, record{checked: true}, false},
		"only read":          {present, record{forks: 1}, false},
		"discarded and read": {present, record{checked: true, forks: 1}, false},
		"shared with a fork": {present, record{}, true},
		"a file's":           {present | exclusive | fileOrShared, record{}, false},
		"shared memory":      {present | fileOrShared, record{shared: true}, true},
	} {
		if isResident(c.entry, c.record, 1) != c.want {
			t.Errorf("%s: want %v", name, c.want)
		}
	}
}
