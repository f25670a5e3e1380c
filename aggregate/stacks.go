package aggregate

import (
	"encoding/binary"
	"hash/maphash"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// framesPerStack is the mean depth for which a full stack table has room.
const framesPerStack = 32

// stack is a Stack in the table.
type stack struct {
	Stack
	hash uint64
	next *stack // with the same hash
	refs int
	// live is scratch space, in which Tick sums the stack's sites.
	live Estimate
}

// stackTable interns stacks, and counts the references to them and to their files.
type stackTable struct {
	seed                maphash.Seed
	byHash              map[uint64]*stack
	files               map[*File]int
	count, frames       int
	maxCount, maxFrames int
	// The markers' stacks are always there, so that a full table has somewhere to count.
	lost, other, expired                                         *stack
	beforeAnon, beforeShared, unexplainedAnon, unexplainedShared *stack
}

func newStackTable(limit int) stackTable {
	marker := func(frame Frame, memory Memory) *stack {
		frames := []Frame{frame}
		return &stack{Stack: Stack{ID: stackID(frames, memory), Frames: frames, Memory: memory}, refs: 1}
	}
	return stackTable{
		seed: maphash.MakeSeed(), byHash: map[uint64]*stack{}, files: map[*File]int{},
		maxCount: limit, maxFrames: limit * framesPerStack,
		lost: marker(Lost, ""), other: marker(Other, ""), expired: marker(Expired, ""),
		beforeAnon: marker(BeforeAttach, AnonMemory), beforeShared: marker(BeforeAttach, SharedMemory),
		unexplainedAnon: marker(Unexplained, AnonMemory), unexplainedShared: marker(Unexplained, SharedMemory),
	}
}

// intern returns the stack of these frames, or nil if it is new and there is no room.
// A new stack has no references yet.
func (t *stackTable) intern(frames []Frame, memory Memory, mayAdd bool) *stack {
	var hash uint64
	for _, frame := range frames {
		hash = hash*31 + maphash.Comparable(t.seed, frame)
	}
	for s := t.byHash[hash]; s != nil; s = s.next {
		if s.Memory == memory && slices.Equal(s.Frames, frames) {
			return s
		}
	}
	if !mayAdd || t.count >= t.maxCount || t.frames+len(frames) > t.maxFrames {
		return nil
	}
	s := &stack{Stack: Stack{ID: stackID(frames, memory), Frames: slices.Clone(frames), Memory: memory}, hash: hash, next: t.byHash[hash]}
	t.byHash[hash] = s
	t.count++
	t.frames += len(frames)
	for _, frame := range frames {
		t.files[frame.File]++
	}
	return s
}

func (t *stackTable) release(s *stack) {
	if s.refs--; s.refs > 0 {
		return
	}
	switch before := t.byHash[s.hash]; {
	case before != s:
		for before.next != s {
			before = before.next
		}
		before.next = s.next
	case s.next != nil:
		t.byHash[s.hash] = s.next
	default:
		delete(t.byHash, s.hash)
	}
	t.count--
	t.frames -= len(s.Frames)
	for _, frame := range s.Frames {
		if t.files[frame.File]--; t.files[frame.File] == 0 {
			delete(t.files, frame.File)
		}
	}
}

// stackID must never change for code in files: dashboards and saved files hold its results.
func stackID(frames []Frame, memory Memory) uint64 {
	var digest xxhash.Digest
	digest.Reset()
	for _, frame := range frames {
		name, offset := frame.File.ID, frame.PublicOffset()
		switch {
		case frame.File.isMarker():
			name, offset = frame.File.Path, 0
		case name == "":
			// An address in generated code may be another function's in each process.
			name = frame.File.Key
		}
		var head [16]byte
		binary.LittleEndian.PutUint64(head[:], uint64(len(name)))
		binary.LittleEndian.PutUint64(head[8:], offset)
		// A digest never fails.
		digest.Write(head[:])
		digest.WriteString(name)
	}
	digest.WriteString(string(memory))
	return digest.Sum64()
}

func (f *File) isMarker() bool { return f.ID == "" && f.Key == "" }
