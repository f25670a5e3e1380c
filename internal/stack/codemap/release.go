package codemap

import (
	"iter"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// An open file keeps its blocks on the disk when it is deleted, and its file system from being
// unmounted. So such a file is closed once nobody maps it, though stacks still need its names:
// the symbolizer saves those first.

const (
	// wakeBytes of newly opened files are reason to look for deleted ones at once.
	wakeBytes = 1 << 20
	// A search is followed by a pause of this many times its CPU time; less while many files are being opened.
	pauseFactor, urgentPauseFactor = 100, 10
	// mountGrace avoids reopening the files of a program that is run repeatedly.
	mountGrace = 5 * time.Second
	// A space's mappings are read again after a pause that doubles while it loads nothing.
	minMapsPause, maxMapsPause = time.Second / 2, 16 * time.Second
)

// unloads is what a space has found out from /proc, since no event tells of an unmapping.
type unloads struct {
	objects map[*Object]bool
	next    time.Time
	pause   time.Duration
}

// Notify has wake called when Release should not wait for its next turn. wake must not call it itself.
func (f *Files) Notify(wake func()) { f.wake = wake }

func (f *Files) countOpened(bytes int64) {
	f.openedBytes += bytes
	if f.openedBytes >= wakeBytes {
		f.wake()
	}
}

// Release closes the files that would pin disk space or a mount, except those in kept.
// It calls closing with each first. Call it every second, when every sample so far has been
// unwound: a file that one call finds unused is closed by the next.
func (f *Files) Release(now time.Time, spaces iter.Seq[*Space], kept []*Object, closing func(*Object)) {
	for _, object := range kept {
		delete(f.unused, object)
	}
	if len(f.unused) > 0 {
		f.closeUnused(spaces, closing)
	}
	pause := pauseFactor * f.searchCost
	if f.openedBytes >= wakeBytes {
		pause = urgentPauseFactor * f.searchCost
	}
	if now.Sub(f.searched) < pause {
		return
	}
	f.searched, f.openedBytes = now, 0
	f.searchCost = cputime.Of(func() {
		f.findUnused(now, spaces, kept)
		if len(f.roots) > 1 || len(f.open) == 0 { // else the one root is still in use
			f.collectRoots(spaces)
		}
	})
	if len(f.unused) > 0 {
		f.wake()
	}
}

// ownMount returns the ID of our root's mount; on error 0, which no mount has.
func ownMount() uint64 {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, "/", 0, unix.STATX_MNT_ID, &stat) != nil {
		return 0
	}
	return stat.Mnt_id
}

func (f *Files) findUnused(now time.Time, spaces iter.Seq[*Space], kept []*Object) {
	harmful, newlyDeleted := map[*Object]bool{}, map[*Object]bool{}
	for object := range f.open {
		state := object.State()
		if state.Deleted && !object.state.Deleted {
			newlyDeleted[object] = true
		}
		object.state = state
		if state.Deleted || state.Overwritten || state.Mount != f.ownMount {
			harmful[object] = true
		}
	}
	for _, object := range kept {
		delete(harmful, object)
	}
	if len(harmful) == 0 {
		return
	}
	for s := range spaces {
		s.findUnloads(now, harmful, newlyDeleted)
		for _, r := range s.regions {
			if r.Object != nil && !s.unloads.objects[r.Object] {
				r.Object.lastMapped = now
			}
		}
	}
	for object := range harmful {
		unmappedFor := now.Sub(object.lastMapped)
		if object.state.Overwritten || object.state.Deleted && unmappedFor > 0 || unmappedFor > mountGrace {
			f.unused[object] = true
		}
	}
}

// findUnloads rereads the process's mappings if it may have unloaded a file that is
// deleted, or on a mount that the program itself does not keep busy.
func (s *Space) findUnloads(now time.Time, harmful, newlyDeleted map[*Object]bool) {
	var programMount uint64
	if at := slices.IndexFunc(s.regions, func(r Region) bool { return r.Object != nil && r.Object.isProgram }); at >= 0 {
		programMount = s.regions[at].Object.state.Mount
	}
	due := slices.ContainsFunc(s.regions, func(r Region) bool {
		o := r.Object
		if !harmful[o] || o.isProgram || s.unloads.objects[o] {
			return false
		}
		return newlyDeleted[o] || (o.state.Deleted || o.state.Mount != programMount) && !now.Before(s.unloads.next)
	})
	if !due || s.process == nil {
		return
	}
	s.unloads.pause = min(max(2*s.unloads.pause, minMapsPause), maxMapsPause)
	s.unloads.next = now.Add(s.unloads.pause)
	if mappings, err := s.process.Maps(); err == nil { // else all count as loaded until the next time
		s.unloads.objects = s.absentFrom(mappings)
	}
}

// absentFrom errs towards loaded: text may be writable for a moment, or a copy.
func (s *Space) absentFrom(mappings []proc.Mapping) map[*Object]bool {
	inodes, loaded, absent := map[uint64]bool{}, map[*Object]bool{}, map[*Object]bool{}
	for _, m := range mappings {
		inodes[m.Inode] = true
		if !m.Exec {
			continue
		}
		first, end := s.overlapping(m)
		for _, r := range s.regions[first:end] {
			loaded[r.Object] = true
		}
	}
	for _, r := range s.regions {
		if r.Object != nil && !loaded[r.Object] && !inodes[r.Inode] {
			absent[r.Object] = true
		}
	}
	return absent
}

func (f *Files) closeUnused(spaces iter.Seq[*Space], closing func(*Object)) {
	for s := range spaces {
		s.forget(f.unused)
	}
	byCode := map[*code][]*Object{}
	for object := range f.unused {
		closing(object)
		f.forget(object)
		byCode[object.code] = append(byCode[object.code], object)
	}
	for c, objects := range byCode {
		f.retire(c, objects)
	}
}

// forget drops the regions of objects. An overwritten one may still be running, so its regions
// stay, as those of a file that cannot be read.
func (s *Space) forget(objects map[*Object]bool) {
	if !slices.ContainsFunc(s.regions, func(r Region) bool { return objects[r.Object] }) {
		return
	}
	var regions []Region
	for _, r := range s.regions {
		if objects[r.Object] {
			delete(s.unloads.objects, r.Object)
			if !r.Object.state.Overwritten {
				continue
			}
			r.Object = nil
		}
		regions = append(regions, r)
	}
	s.regions = regions
}

// retire closes objects of c that are forgotten already, once the names of its frames are saved.
func (f *Files) retire(c *code, objects []*Object) {
	closeAll := func() {
		for _, object := range objects {
			object.close()
		}
	}
	if !slices.ContainsFunc(c.copies, func(o *Object) bool { return !f.open[o] }) {
		closeAll()
		return
	}
	c.takeFingerprint()
	if len(c.offsets) == maxOffsets {
		f.Unopened++
	}
	f.symbols.Retire(c.model.Key, slices.Collect(maps.Keys(c.offsets)), closeAll)
	former := c.copies
	c.copies, c.table, c.scanned = nil, nil, false
	for _, object := range slices.AppendSeq(former, maps.Keys(f.open)) {
		if object.code == c && f.open[object] {
			f.offerToSymbolizer(object)
		}
	}
}
