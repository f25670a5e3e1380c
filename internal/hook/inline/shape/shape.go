// Package shape says how the inline hook treats each allocator function, whether the library
// exports it or is injected in front of it.
package shape

import (
	"encoding/binary"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/allocator"
)

// Way names one of the library's entries, allocprof_enter_WAY.
type Way string

const (
	Malloc  Way = "malloc"
	Free    Way = "free"
	Calloc  Way = "calloc"
	Realloc Way = "realloc"
	New     Way = "new"
	Any     Way = "any"
)

// ObservedFunction is a libc function that changes what the hook may do. src/observe.h handles it.
type ObservedFunction struct {
	// Names are its aliases.
	Names []string
	// Diverted says that an injection diverts it too, and not only a preloaded library exports it.
	Diverted bool
	// InstallsFilters says that the hook may make no system call unless it sees this function's calls.
	InstallsFilters bool
}

// ObservedFunctions are in the order of enum observed_function. Other tools often probe mmap, munmap
// and madvise, so an injection leaves those as they are.
var ObservedFunctions = []ObservedFunction{
	{Names: []string{"syscall"}, Diverted: true, InstallsFilters: true},
	{Names: []string{"prctl"}, Diverted: true, InstallsFilters: true},
	{Names: []string{"mprotect"}, Diverted: true},
	{Names: []string{"pkey_mprotect"}, Diverted: true},
	{Names: []string{"mmap", "mmap64"}},
	{Names: []string{"munmap"}},
	{Names: []string{"madvise"}},
	{Names: []string{"mlockall"}, Diverted: true},
	{Names: []string{"setrlimit", "setrlimit64"}, Diverted: true},
	{Names: []string{"prlimit", "prlimit64"}, Diverted: true},
	{Names: []string{"fork"}, Diverted: true},
	{Names: []string{"pthread_setname_np"}, Diverted: true},
	{Names: []string{"dlopen"}},
	{Names: []string{"dlclose"}},
}

// FindObserved returns the index in ObservedFunctions of the function with that name, or -1.
func FindObserved(name string) int {
	return slices.IndexFunc(ObservedFunctions, func(f ObservedFunction) bool { return slices.Contains(f.Names, name) })
}

// DescribeObserved returns the description of an observed function, which takes no size and no block.
func DescribeObserved(name string) allocator.Function {
	return allocator.Function{Name: name, SizeArg: -1, CountArg: -1, PointerArg: -1, OutArg: -1}
}

// IsObserved reports whether DescribeObserved made f.
func IsObserved(f allocator.Function) bool { return f.SizeArg < 0 && f.PointerArg < 0 }

// WayIn returns the fastest entry that suits the function.
func WayIn(f allocator.Function) Way {
	switch {
	case f.Role == allocator.Free && f.PointerArg == 0:
		return Free
	case isLeaf(f):
		return Malloc
	case !allocator.IsKnown(f): // the entries below do not pass on arguments that are on the stack
	case f.Name == "_Znwm" || f.Name == "_Znam":
		return New
	case f.Throws || f.InPlace || f.OutArg >= 0:
	case f.Role == allocator.Alloc && f.CountArg == 0 && f.SizeArg == 1:
		return Calloc
	case f.Role == allocator.Realloc && f.PointerArg == 0 && f.SizeArg == 1 && f.CountArg < 0:
		return Realloc
	}
	return Any
}

// isLeaf holds for plain malloc, under any prefix.
func isLeaf(f allocator.Function) bool {
	return f.Role == allocator.Alloc && f.SizeArg == 0 && f.CountArg < 0 && f.OutArg < 0 && !f.Throws &&
		strings.HasSuffix("_"+f.Name, "_malloc")
}

// Throws reports whether an exception can leave the function.
func Throws(f allocator.Function) bool { return f.Throws && !strings.Contains(f.Name, "nothrow") }

// ReturnsSize reports whether the function returns the block's size too, in a second register.
func ReturnsSize(f allocator.Function) bool { return strings.Contains(f.Name, "size_returning_") }

// Encode returns the last word of struct hook.
func Encode(f allocator.Function) uint64 {
	token, _ := allocator.CutToken(f.Name)
	nothrowLacksSize := Throws(f) && ReturnsSize(f) && token != ""
	observed := bit(IsObserved(f)) * byte(FindObserved(f.Name)+1)
	return binary.LittleEndian.Uint64([]byte{
		byte(f.SizeArg), byte(f.CountArg), byte(f.PointerArg), byte(f.OutArg),
		bit(isLeaf(f)), bit(Throws(f)) | bit(nothrowLacksSize)<<1 | observed<<2, bit(f.InPlace), bit(strings.HasSuffix(f.Name, "reallocf")),
	})
}

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}

// mimallocNothrowVariants go before the nothrow forms, which in mimalloc let the new-handler throw.
var mimallocNothrowVariants = map[string]string{
	"_Znwm": "mi_malloc", "_Znam": "mi_malloc", "mi_new": "mi_malloc", "mi_new_n": "mi_mallocn",
	"_ZnwmSt11align_val_t": "mi_malloc_aligned", "_ZnamSt11align_val_t": "mi_malloc_aligned",
	"mi_new_aligned": "mi_malloc_aligned", "mi_new_realloc": "mi_realloc", "mi_new_reallocn": "mi_reallocn",
	"mi_heap_alloc_new": "mi_heap_malloc", "mi_heap_alloc_new_n": "mi_heap_mallocn",
}

// NothrowVariants names, best first, the functions that take the arguments of one that throws and do its
// work, but return null where it would throw.
func NothrowVariants(f allocator.Function) []string {
	if !Throws(f) {
		return nil
	}
	var variants []string
	if variant, ok := mimallocNothrowVariants[f.Name]; ok {
		variants = append(variants, variant)
	}
	// A hot_cold_t is only a hint, so the form without it will do. A token picks a partition of the
	// heap, and must stay.
	token, name := allocator.CutToken(strings.TrimSuffix(f.Name, "12__hot_cold_t"))
	switch form, returnsSize := strings.CutPrefix(name, "__size_returning_new"); {
	case returnsSize && token == "":
		variants = append(variants, "tcmalloc_size_returning_operator_new"+form+"_nothrow")
	case returnsSize && strings.HasPrefix(form, "_aligned"):
		variants = append(variants, token+"_ZnwmSt11align_val_tRKSt9nothrow_t")
	case returnsSize:
		variants = append(variants, token+"_ZnwmRKSt9nothrow_t")
	case name == "_Znwm" || name == "_Znam":
		// A static link drops the nothrow form unless the program uses it.
		variants = append(variants, token+name+"RKSt9nothrow_t", token+"malloc")
	case strings.HasPrefix(name, "_Zn"):
		variants = append(variants, token+name+"RKSt9nothrow_t")
	case strings.HasPrefix(name, "tc_new"):
		variants = append(variants, name+"_nothrow")
	}
	return variants
}
