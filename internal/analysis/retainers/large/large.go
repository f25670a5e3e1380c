// Package large makes the arrays that have an element for each block.
package large

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// minBytes is a few huge pages.
const minBytes = 8 << 20

// Make is make with huge pages, where the kernel has them. Such an array is read all over, and with
// small pages its faults and TLB misses take longer than the work.
func Make[T any](length, capacity int) []T {
	array := make([]T, length, capacity)
	var element T
	if size := uintptr(capacity) * unsafe.Sizeof(element); size >= minBytes {
		start := unsafe.Pointer(unsafe.SliceData(array))
		bytes := unsafe.Slice((*byte)(start), size)
		unix.Madvise(bytes[-uintptr(start)%uintptr(os.Getpagesize()):], unix.MADV_HUGEPAGE)
	}
	return array
}
