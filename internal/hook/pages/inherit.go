package pages

import (
	"math"
	"os"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/loader"
)

// After a fork, several processes map one private page, and exactly one of their tables has its record.
// When that process gives the page up, the record moves to another that may still map it. That
// process's pagemap then confirms the page, or the record moves on.

// Heir returns the table of a process that may map an inherited page, or nil if its program has ended.
type Heir func() *Table

// SetChildren tells the table of its process's children. forkCount is the number of forks so far.
// listChildren returns the children from fork number sinceFork on, counted from 0, the oldest first.
func (t *Table) SetChildren(forkCount uint32, listChildren func(sinceFork uint32) []Heir) {
	t.forks, t.listChildren = forkCount, listChildren
}

// listHeirs returns the other processes that may map the page of a record.
func (t *Table) listHeirs(r record) []Heir {
	switch {
	case r.shared || t.listChildren == nil:
		return nil
	case r.inherited != nil:
		return append(t.listChildren(0), *r.inherited...)
	case r.forks == t.forks:
		return nil
	}
	return t.listChildren(r.forks)
}

// bequeath moves a record that the table has lost to an heir, and reports whether one took it.
func (t *Table) bequeath(address uint64, r record) bool {
	heirs := t.listHeirs(r)
	if len(heirs) == 0 {
		return false
	}
	return giveToHeir(heirs, address, func() (aggregate.Page, bool) { return t.model.GetPage(r.key) })
}

// giveToHeir adds a page to the first heir that has no page of its own at address. getPage returns
// false for a page that thinning left out.
func giveToHeir(heirs []Heir, address uint64, getPage func() (aggregate.Page, bool)) bool {
	for i, getTable := range heirs {
		heir := getTable()
		if heir == nil {
			continue
		}
		if _, taken := heir.records[address]; taken {
			continue
		}
		if heir.room.Used >= heir.room.Limit {
			heir.room.Refused++
			return false
		}
		heir.clock++
		// No process has this count of forks, so a check accepts that others map the page too.
		r := record{version: heir.clock, forks: math.MaxUint32, inherited: new(heirs[i+1:])}
		if page, sampled := getPage(); sampled {
			page.Key, page.Address, r.key = heir.clock, address, heir.clock
			page.Unhooked = true // the heir's hook has not seen the blocks in it
			heir.model.AddPage(page)
		}
		heir.put(address, r)
		return true
	}
	return false
}

// BequeathAll is for the end of a program, before Close. It returns the keys of the pages that heirs now count.
func (t *Table) BequeathAll() (keys []uint64) {
	for address, r := range t.records {
		if t.bequeath(address, r) && r.key != 0 {
			keys = append(keys, r.key)
		}
	}
	return keys
}

// ApplyCopy handles a copy-on-write fault in a process that already counts the page: one with a
// record of it or, if countsOlderPages is set, one with none. The extra page goes to the heir that keeps
// the original, under the stack of the write, and so ends when that heir does. It reports whether it
// has handled the event. If not, the caller must use Apply.
func (t *Table) ApplyCopy(e *loader.Pages, countsOlderPages bool, describe func() aggregate.Page) (handled bool) {
	getPage := func() (page aggregate.Page, sampled bool) {
		if e.Probability == 0 {
			return page, false
		}
		page = describe()
		page.Size, page.Probability = uint64(os.Getpagesize()), e.Probability
		return page, true
	}
	for address := range t.selection.Within(e.Start, e.End) {
		r, known := t.records[address]
		if !known && !countsOlderPages || !giveToHeir(t.listHeirs(r), address, getPage) {
			continue
		}
		handled = true
		if known {
			t.clock++
			r.version, r.forks, r.inherited = t.clock, t.forks, nil
			t.records[address] = r
		}
	}
	return handled
}
