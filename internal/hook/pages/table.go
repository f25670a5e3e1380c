package pages

import (
	"iter"
	"os"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/loader"
)

// Model is where a Table keeps the pages that count.
type Model interface {
	AddPage(aggregate.Page)
	DropPage(key uint64)
	MovePage(key, address uint64)
	GetPage(key uint64) (aggregate.Page, bool)
}

// Selection is loader.PageSelection.
type Selection interface {
	Stratum(address uint64) uint64
	Within(start, end uint64) iter.Seq[uint64]
}

// Room is the limit that all tables share. Refused counts the ranges that did not fit.
type Room struct {
	Used, Limit int
	Refused     uint64
}

// record is a selected page that is believed to be resident.
type record struct {
	// key names it in the model. It is 0 for a page that thinning left out, which so gets no second chance.
	key uint64
	// version changes with every event about the page, so that a Check from before does not apply.
	version uint64
	shared  bool
	// checked is set once pagemap has shown it. forks is the process's count at its fault.
	checked bool
	forks   uint32
	// from is where it was before a move that pagemap has yet to confirm.
	from uint64
	// inherited is set if the page came from another table. It has the other processes that may map the page.
	inherited *[]Heir
}

// Table holds the sampled pages of one address space. It does no I/O, and belongs to one goroutine.
type Table struct {
	selection Selection
	room      *Room
	model     Model
	records   map[uint64]record
	// moved has, by stratum, the pages that mremap has brought there.
	moved map[uint64][]uint64
	// unchecked has the addresses that were added since the last Check.
	unchecked map[uint64]struct{}
	clock     uint64
	forks     uint32
	shared    int
	// listChildren is nil unless SetChildren was called.
	listChildren func(sinceFork uint32) []Heir
}

// NewTable returns an empty table.
func NewTable(selection Selection, room *Room, model Model) *Table {
	return &Table{
		selection: selection, room: room, model: model,
		records: map[uint64]record{}, moved: map[uint64][]uint64{}, unchecked: map[uint64]struct{}{},
	}
}

// Len counts the pages, and Unchecked those that pagemap has yet to confirm.
func (t *Table) Len() int       { return len(t.records) }
func (t *Table) Unchecked() int { return len(t.unchecked) }

// PrivateLen leaves out those of shared memory.
func (t *Table) PrivateLen() int { return len(t.records) - t.shared }

// Forked says that the process shares its present pages with a child.
func (t *Table) Forked() { t.forks++ }

// Close gives the table's room back, and leaves the model as it is.
func (t *Table) Close() {
	t.room.Used -= len(t.records)
	t.records, t.moved, t.unchecked = nil, nil, nil
}

// Apply takes in an event, and returns how many pages it added to the model. describe gives their
// stack and kind, and is called at most once.
func (t *Table) Apply(e *loader.Pages, describe func() aggregate.Page) (added int) {
	switch e.Change {
	case loader.PagesMoved:
		t.move(e)
		return 0
	case loader.PagesGone, loader.PagesFresh, loader.PagesCopied:
		for _, address := range t.within(e.Start, e.End) {
			t.drop(address)
		}
	}
	if e.Change == loader.PagesGone {
		return 0
	}
	var page aggregate.Page
	for address := range t.selection.Within(e.Start, e.End) {
		t.clock++
		if known, ok := t.records[address]; ok {
			known.version = t.clock
			t.records[address] = known
			continue
		}
		// A page that came by mremap stands for this stratum already, unless this one is new.
		if e.Change != loader.PagesFresh && len(t.moved[t.selection.Stratum(address)]) > 0 {
			continue
		}
		if t.room.Used >= t.room.Limit {
			t.room.Refused++
			break
		}
		r := record{version: t.clock, shared: e.Memory == loader.SharedMemory, forks: t.forks}
		if e.Probability > 0 {
			if added++; added == 1 {
				page = describe()
				page.Size, page.Probability = uint64(os.Getpagesize()), e.Probability
			}
			page.Key, page.Address, r.key = t.clock, address, t.clock
			t.model.AddPage(page)
		}
		t.put(address, r)
	}
	return added
}

func (t *Table) move(e *loader.Pages) {
	length := min(e.End-e.Start, e.ToEnd-e.To)
	moving := map[uint64]record{}
	for _, address := range t.within(e.Start, e.End) {
		if address-e.Start < length {
			r := t.take(address)
			r.from = address
			moving[address-e.Start+e.To] = r
		} else {
			t.drop(address)
		}
	}
	for _, address := range t.within(e.To, e.ToEnd) {
		t.drop(address)
	}
	for address, r := range moving {
		t.clock++
		r.version = t.clock
		t.put(address, r)
	}
}

// within visits the range or the records, whichever is less.
func (t *Table) within(start, end uint64) (addresses []uint64) {
	if start >= end {
		return nil
	}
	first, last := t.selection.Stratum(start), t.selection.Stratum(end-1)
	if last-first >= uint64(len(t.records)) {
		for address := range t.records {
			addresses = append(addresses, address)
		}
	} else {
		addresses = slices.Collect(t.selection.Within(start, end))
		for stratum := first; stratum <= last && len(t.moved) > 0; stratum++ {
			addresses = append(addresses, t.moved[stratum]...)
		}
	}
	return slices.DeleteFunc(addresses, func(address uint64) bool {
		_, known := t.records[address]
		return !known || address < start || address >= end
	})
}

func (t *Table) isSelected(address uint64) bool {
	for range t.selection.Within(address, address+1) {
		return true
	}
	return false
}

func (t *Table) put(address uint64, r record) {
	t.records[address] = r
	t.room.Used++
	if r.key != 0 {
		t.model.MovePage(r.key, address)
	}
	if r.shared {
		t.shared++
	}
	if !r.checked || r.from != 0 {
		t.unchecked[address] = struct{}{}
	}
	if stratum := t.selection.Stratum(address); !t.isSelected(address) {
		t.moved[stratum] = append(t.moved[stratum], address)
	}
}

func (t *Table) take(address uint64) record {
	r, stratum := t.records[address], t.selection.Stratum(address)
	delete(t.records, address)
	delete(t.unchecked, address)
	t.room.Used--
	if r.shared {
		t.shared--
	}
	if left := slices.DeleteFunc(t.moved[stratum], func(a uint64) bool { return a == address }); len(left) > 0 {
		t.moved[stratum] = left
	} else {
		delete(t.moved, stratum)
	}
	return r
}

func (t *Table) drop(address uint64) {
	r := t.take(address)
	t.bequeath(address, r)
	if r.key != 0 {
		t.model.DropPage(r.key)
	}
}
