package retainers

import (
	"slices"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/process/proc"
)

var skipReasons = map[memimage.SkipCause]string{
	memimage.IsDevice:     "it belongs to a device or to the kernel",
	memimage.NotResident:  "it is not resident in the process",
	memimage.NotInspected: "it is not resident in the process, and its file could not be opened (that needs root or CAP_CHECKPOINT_RESTORE)",
	memimage.OverLimit:    "it exceeds the limit on pages of files and of other processes",
	memimage.NotDumped:    "the core lacks it (bit 3 of coredump_filter adds shared files)",
}

// mayBeHeap is true of shared memory, where runtimes keep their heaps. Pointers are rare in a disk file or a device.
func mayBeHeap(s memimage.Skipped) bool { return s.Storage == proc.SharedMemory }

// noteSkipped adds one note for each cause and effect of mappings that were not copied.
func noteSkipped(skipped []memimage.Skipped, result *Result) {
	var totals []memimage.Skipped
	for _, s := range skipped {
		index := slices.IndexFunc(totals, func(total memimage.Skipped) bool { return total.Cause == s.Cause && mayBeHeap(total) == mayBeHeap(s) })
		if index < 0 {
			totals = append(totals, s)
		} else {
			totals[index].Bytes += s.Bytes
		}
	}
	for _, total := range totals {
		effect := "a block that is referenced only from there is listed as unreachable"
		if result.incomplete {
			effect = "no block is called unreachable"
		}
		result.note("%s of mapped memory, such as %s, was not read, because %s, so %s",
			human.Bytes(float64(total.Bytes)), human.Text(total.Path), skipReasons[total.Cause], effect)
	}
}
