// Package ring reads the memory through which the inline hook reports. src/ring.h has the protocol.
//
// A ring is its process's memory. Every number in it is copied once and then checked, so a process
// that scribbles on it spoils its own profile, and nothing else.
package ring

import (
	"runtime"
	"sync/atomic"
	"unsafe"
)

// Name is that of a ring's memfd.
const Name = "allocprof-ring"

// The sizes of a ring.
const (
	headerBytes  = 64 << 10
	SegmentBytes = 512 << 10
	MaxSegments  = 512
	cellAlign    = 32
	nameBytes    = 16
)

const (
	sinceAttach = iota
	sinceFork
	sinceExec
)

type tally struct{ samples, bytes atomic.Uint64 }

type header struct {
	last                      atomic.Uint64
	_                         [2]uint64 // the writers' own
	closed, left, sandboxed   atomic.Uint64
	loads, unloads, lostFrees atomic.Uint64
	losses                    [len(lossReasons)]tally
	born, origin, parent      uint64
	name                      [nameBytes]byte
	used                      [MaxSegments]atomic.Uint32
}

// The drops that this package counts.
const (
	DropUndelivered = "inline_undelivered"
	DropTableFull   = "inline_table_full"
	dropSample      = "ring_full_sample"
	dropStack       = "ring_full_stack"
	dropCapture     = "runtime_frames"
	dropFree        = "lost_free"
	dropCorrupt     = "inline_ring_corrupt"
	dropRefused     = "inline_ring_refused"
)

var lossReasons = [...]string{DropUndelivered, dropSample, DropTableFull}

const (
	kindVoid = iota
	kindSample
	kindFree
	kindMaps
)

const (
	flagReplaces = 1 << iota
	flagHasStack
	flagNotCaptured
	flagBoundsTime
)

type record struct {
	previous, bytes uint32
	kind, flags     uint16
	length          uint32
	time, block     uint64
}

// sampleBody follows the record of a sample, and the stack follows it.
type sampleBody struct {
	size, weight, movedFrom uint64
	thread                  [nameBytes]byte
	pc, sp                  uint64
	saved                   [12]uint64
	// capturedAt and farAt count from the start of the record.
	capturedAt, capturedBytes, farAt, farBytes uint32
	farStart, threadID                         uint64
}

const (
	recordBytes = uint32(unsafe.Sizeof(record{}))
	bodyBytes   = uint32(unsafe.Sizeof(sampleBody{}))
)

// savedRegisters and spRegister are DWARF numbers.
var savedRegisters, spRegister = func() ([]int, int) {
	if runtime.GOARCH == "arm64" {
		return []int{19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30}, 31
	}
	return []int{3, 6, 12, 13, 14, 15}, 7
}()

func at[T any](memory []byte, offset uint32) *T {
	return (*T)(unsafe.Pointer(&memory[offset:][:unsafe.Sizeof(*new(T))][0]))
}
