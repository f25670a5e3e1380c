package memimage

import (
	"errors"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	// maxOptionalBytes limits what is copied beyond the process's own memory: the resident pages of
	// disk files, and shared memory that is not in its page tables. Both can be far larger.
	maxOptionalBytes = 512 << 20
	maxOpenFiles     = 512
)

// Skipped is a mapping, or a part of one, that may hold pointers and was not copied.
type Skipped struct {
	Path    string
	Storage proc.Storage
	Bytes   uint64
	Cause   SkipCause
}

// SkipCause says why memory was not copied.
type SkipCause int

const (
	// IsDevice means that reading could have side effects.
	IsDevice SkipCause = iota
	// NotResident means that reading would fault pages into the process.
	NotResident
	// NotInspected is NotResident for shared memory whose file could not be opened. It may be a hole.
	NotInspected
	// OverLimit means that the copy would exceed maxOptionalBytes.
	OverLimit
	// NotDumped means that a core lacks the memory.
	NotDumped
)

// fileID includes the path, since System V segments and memfds number their inodes independently on one device.
type fileID struct {
	device, inode uint64
	path          string
}

func getFileID(m *proc.Mapping) fileID { return fileID{m.Device, m.Inode, m.Path} }

// sharedFiles has the files behind a process's shared mappings.
type sharedFiles map[fileID]proc.MappedFile

// IsProfilerRing reports whether a mapping is the inline hook's ring, which has the address of every sampled block.
func IsProfilerRing(m *proc.Mapping) bool { return strings.HasPrefix(m.Path, "/memfd:allocprof") }

// inspectSharedFiles must run before the pause: a stopped process may be the server of a filesystem that it has mapped.
func inspectSharedFiles(p *proc.Process) (sharedFiles, error) {
	mappings, err := p.Maps()
	files, inspector := sharedFiles{}, proc.MappedFileInspector{Process: p}
	openCount := 0
	for _, m := range mappings {
		if _, isKnown := files[getFileID(&m)]; isKnown || !m.Shared || IsProfilerRing(&m) {
			continue
		}
		file := inspector.Inspect(m)
		if file.Contents != nil {
			openCount++
		}
		if file.Contents != nil && openCount > maxOpenFiles {
			file.Contents.Close()
			file.Contents = nil
		}
		files[getFileID(&m)] = file
	}
	return files, err
}

func (files sharedFiles) close() {
	for _, file := range files {
		file.Contents.Close()
	}
}

// sumMemoryBytes returns the allocated size of all shared memory.
func (files sharedFiles) sumMemoryBytes() (bytes uint64) {
	for _, file := range files {
		if file.Storage == proc.SharedMemory {
			bytes += file.AllocatedBytes
		}
	}
	return bytes
}

// sharedObject is one file with all its views, which are the mappings of it.
type sharedObject struct {
	proc.MappedFile
	views []*proc.Mapping
	// listed has the file offsets that already have an extent, sorted and disjoint.
	listed []Range
}

// groupViews returns the objects that may hold pointers. It leaves out code, and
// read-only views of anything but shared memory.
func (files sharedFiles) groupViews(mappings []proc.Mapping) (objects []*sharedObject) {
	byID := map[fileID]*sharedObject{}
	for i := range mappings {
		m := &mappings[i]
		if !m.Shared || IsProfilerRing(m) {
			continue
		}
		id := getFileID(m)
		file, isKnown := files[id]
		if !isKnown { // mapped since the inspection
			file.Storage = proc.GuessStorage(m.Path)
		}
		if !m.Write && (m.Exec || file.Storage != proc.SharedMemory) {
			continue
		}
		if byID[id] == nil {
			byID[id] = &sharedObject{MappedFile: file}
			objects = append(objects, byID[id])
		}
		byID[id].views = append(byID[id].views, m)
	}
	return objects
}

// sharedLister finds the pages to copy from shared mappings.
type sharedLister struct {
	findResident  func(*proc.Mapping) ([]extent, error)
	extents       []extent
	skipped       []Skipped
	optionalBytes uint64
}

// list adds each page of the object once, however many views it has. A resident page is read through
// the process, and any other from the file, so that nothing is faulted in.
func (l *sharedLister) list(o *sharedObject) error {
	if o.Storage == proc.Device {
		l.skip(o, o.sumUnlistedBytes(), IsDevice)
		return nil
	}
	var resident []extent
	for _, view := range o.views {
		found, err := l.findResident(view)
		if err != nil {
			return err
		}
		resident = append(resident, o.claim(view, found)...)
	}
	if o.Storage == proc.DiskFile {
		l.addOptional(o, resident)
	} else {
		l.extents = append(l.extents, resident...)
	}
	switch {
	case o.Contents != nil:
		return l.listFromFile(o)
	case o.IsInspected:
		residentBytes := sumExtentBytes(resident)
		l.skip(o, min(o.sumUnlistedBytes(), max(o.AllocatedBytes, residentBytes)-residentBytes), NotResident)
	case o.Storage == proc.SharedMemory:
		l.skip(o, o.sumUnlistedBytes(), NotInspected)
	default:
		l.skip(o, o.sumUnlistedBytes(), NotResident)
	}
	return nil
}

// listFromFile adds the data that is not in the process's page tables: a forked child starts with no
// entry for shared memory, and neither a swapped page nor one that another process wrote has one.
func (l *sharedLister) listFromFile(o *sharedObject) error {
	var extents []extent
	for _, view := range o.views {
		found, err := findData(o.Contents, view)
		if err != nil {
			return err
		}
		extents = append(extents, o.claim(view, found)...)
	}
	l.addOptional(o, extents)
	return nil
}

func (l *sharedLister) addOptional(o *sharedObject, extents []extent) {
	bytes := sumExtentBytes(extents)
	if l.optionalBytes+bytes > maxOptionalBytes {
		l.skip(o, bytes, OverLimit)
		return
	}
	l.optionalBytes += bytes
	l.extents = append(l.extents, extents...)
}

func (l *sharedLister) skip(o *sharedObject, bytes uint64, cause SkipCause) {
	if bytes > 0 {
		l.skipped = append(l.skipped, Skipped{Path: o.views[0].Path, Storage: o.Storage, Bytes: bytes, Cause: cause})
	}
}

// claim returns the parts of a view's extents that are not listed yet, and marks them as listed.
func (o *sharedObject) claim(view *proc.Mapping, extents []extent) (claimed []extent) {
	bias := view.Start - view.Offset
	var offsets []Range
	for _, e := range extents {
		for _, part := range (Range{e.Start - bias, e.End - bias}).Without(o.listed) {
			e.Range = Range{part.Start + bias, part.End + bias}
			e.fileOffset = part.Start
			claimed = append(claimed, e)
			offsets = append(offsets, part)
		}
	}
	if len(offsets) > 0 {
		o.listed = Merge(slices.Concat(o.listed, offsets))
	}
	return claimed
}

// sumUnlistedBytes returns the size of the mapped offsets that have no extent.
func (o *sharedObject) sumUnlistedBytes() (bytes uint64) {
	var mapped []Range
	for _, view := range o.views {
		mapped = append(mapped, getOffsets(view))
	}
	for _, offsets := range Merge(mapped) {
		for _, part := range offsets.Without(o.listed) {
			bytes += part.Len()
		}
	}
	return bytes
}

func getOffsets(view *proc.Mapping) Range {
	return Range{view.Offset, view.Offset + view.End - view.Start}
}

// findData returns the parts of a view that are not holes in the file.
func findData(file *os.File, view *proc.Mapping) (extents []extent, err error) {
	offsets, bias := getOffsets(view), view.Start-view.Offset
	for offset := offsets.Start; offset < offsets.End; {
		start, err := file.Seek(int64(offset), unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || err == nil && uint64(start) >= offsets.End {
			break
		}
		if err != nil {
			return nil, err
		}
		end, err := file.Seek(start, unix.SEEK_HOLE)
		if errors.Is(err, unix.ENXIO) { // another process has truncated the file
			break
		}
		if err != nil {
			return nil, err
		}
		firstPage := uint64(start) &^ (PageSize - 1)
		offset = min((max(uint64(end), firstPage+1)+PageSize-1)&^(PageSize-1), offsets.End)
		extents = append(extents, extent{Range: Range{firstPage + bias, offset + bias}, nonResident: true, file: file})
	}
	return extents, nil
}

func sumExtentBytes(extents []extent) (bytes uint64) {
	for _, e := range extents {
		bytes += e.Len()
	}
	return bytes
}
