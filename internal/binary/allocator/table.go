package allocator

import "strings"

// family describes one allocator. Its functions are declared as for ParseFunctions.
type family struct {
	name string
	// signatures are symbols of which any one shows that a file holds this allocator.
	signatures []string
	// prefixes go before each of the functions, one at a time.
	prefixes  []string
	functions string
	// others have no prefix.
	others string
	// libc says that operator new in the same file is the C++ library's, which calls malloc.
	libc bool
}

// standard is what any allocator may define, without a prefix.
const standard = allocating + `free=free, free=cfree, free=free_sized, free=free_aligned_sized,`

const allocating = `malloc=malloc, calloc=calloc, realloc=realloc,
	memalign=aligned_alloc, memalign=memalign, posix_memalign=posix_memalign, malloc=valloc, malloc=pvalloc,`

// replacements are defined beside the standard ones by allocators other than a libc's own.
// In a libc, reallocarray only ever forwards to realloc.
var replacements = `realloc=reallocarray(ptr,count,size), realloc=reallocf, free=sdallocx,` + newOperators() + deleteOperators() + sizeReturning

// sizeReturning are forms of new that return the block in one register, and its size in the next.
const sizeReturning = `new=__size_returning_new, new=__size_returning_new_hot_cold,
	new=__size_returning_new_aligned, new=__size_returning_new_aligned_hot_cold,`

// tokened are the functions that Clang's -fsanitize=alloc-token calls as __alloc_token_ID_NAME.
// A block is freed as any other.
var tokened = allocating + `realloc=reallocarray(ptr,count,size),` + newOperators() + sizeReturning

// tokens are the IDs that tcmalloc always has.
var tokens = []string{tokenPrefix + "0_", tokenPrefix + "1_"}

const jemalloc = standard + `malloc=mallocx, realloc=rallocx, xallocx=xallocx, free=dallocx, free=sdallocx`

var families = []family{
	{
		name: "jemalloc", signatures: []string{"mallocx", "je_malloc", "je_mallocx", "_rjem_malloc", "_rjem_mallocx"},
		prefixes:  []string{"", "je_", "_rjem_"},
		functions: jemalloc,
	},
	{
		name: "tcmalloc", signatures: []string{"tc_malloc", "TCMallocInternalMalloc"}, prefixes: []string{"tc_"},
		functions: standard + `malloc=malloc_skip_new_handler,
			new=new, new=new_nothrow, new=new_aligned, new=new_aligned_nothrow,
			new=newarray, new=newarray_nothrow, new=newarray_aligned, new=newarray_aligned_nothrow,
			free=delete, free=delete_nothrow, free=delete_sized,
			free=delete_aligned, free=delete_aligned_nothrow, free=delete_sized_aligned,
			free=deletearray, free=deletearray_nothrow, free=deletearray_sized,
			free=deletearray_aligned, free=deletearray_aligned_nothrow, free=deletearray_sized_aligned`,
		others: `new=tcmalloc_size_returning_operator_new_nothrow, new=tcmalloc_size_returning_operator_new_hot_cold_nothrow,
			new=tcmalloc_size_returning_operator_new_aligned_nothrow, new=tcmalloc_size_returning_operator_new_aligned_hot_cold_nothrow`,
	},
	{
		name: "mimalloc", signatures: []string{"mi_free"}, prefixes: []string{"mi_"},
		functions: standard + `malloc=malloc_small, malloc=malloc_aligned, malloc=malloc_aligned_at,
			malloc=zalloc, malloc=zalloc_small, malloc=zalloc_aligned, malloc=zalloc_aligned_at,
			calloc=mallocn, calloc=calloc_aligned, calloc=calloc_aligned_at,
			realloc=expand, realloc=reallocf, realloc=realloc_aligned, realloc=realloc_aligned_at,
			realloc=rezalloc, realloc=rezalloc_aligned, realloc=rezalloc_aligned_at,
			realloc=reallocn(ptr,count,size), realloc=reallocarray(ptr,count,size), realloc=recalloc(ptr,count,size),
			realloc=recalloc_aligned(ptr,count,size), realloc=recalloc_aligned_at(ptr,count,size),
			new=new, new=new_nothrow, new=new_aligned, new=new_aligned_nothrow, new=new_n(count,size),
			renew=new_realloc, renew=new_reallocn(ptr,count,size),
			free=free_size, free=free_aligned, free=free_size_aligned, free=free_small, free=free_small_nonnull,

			malloc=umalloc, malloc=umalloc_small, malloc=umalloc_aligned, malloc=uzalloc_small, malloc=uzalloc_aligned,
			calloc=ucalloc, realloc=urealloc, free=ufree,

			theap_malloc(_,size), theap_malloc_small(_,size), theap_malloc_aligned(_,size),
			theap_zalloc(_,size), theap_zalloc_small(_,size), theap_zalloc_aligned(_,size), theap_calloc(_,count,size),
			realloc=theap_realloc(_,ptr,size), realloc=theap_rezalloc(_,ptr,size),

			heap_malloc(_,size), heap_malloc_small(_,size), heap_malloc_aligned(_,size), heap_malloc_aligned_at(_,size),
			heap_zalloc(_,size), heap_zalloc_small(_,size), heap_zalloc_aligned(_,size), heap_zalloc_aligned_at(_,size),
			heap_mallocn(_,count,size), heap_calloc(_,count,size),
			heap_calloc_aligned(_,count,size), heap_calloc_aligned_at(_,count,size),
			realloc=heap_realloc(_,ptr,size), realloc=heap_reallocf(_,ptr,size),
			realloc=heap_realloc_aligned(_,ptr,size), realloc=heap_realloc_aligned_at(_,ptr,size),
			realloc=heap_rezalloc(_,ptr,size), realloc=heap_rezalloc_aligned(_,ptr,size),
			realloc=heap_rezalloc_aligned_at(_,ptr,size),
			realloc=heap_reallocn(_,ptr,count,size), realloc=heap_recalloc(_,ptr,count,size),
			realloc=heap_recalloc_aligned(_,ptr,count,size), realloc=heap_recalloc_aligned_at(_,ptr,count,size),
			new=heap_alloc_new(_,size), new=heap_alloc_new_n(_,count,size)`,
	},
	{
		name: "glibc", signatures: []string{"__libc_alloca_cutoff", "_int_malloc"}, libc: true,
		prefixes: []string{"__libc_"}, functions: standard,
	},
	{name: "musl", signatures: []string{"__dls3", "__libc_malloc_impl", "__malloc0"}, libc: true},
}

const aligned, nothrow = "St11align_val_t", "RKSt9nothrow_t"

// newOperators declares the replaceable forms of new. A nothrow one counts as throwing, since it may
// catch what the new-handler throws.
func newOperators() string {
	var list strings.Builder
	for _, form := range []string{"", aligned, nothrow, aligned + nothrow} {
		for _, operator := range []string{"new=_Znwm", "new=_Znam"} {
			list.WriteString(operator + form + "," + operator + form + "12__hot_cold_t,")
		}
	}
	return list.String()
}

func deleteOperators() string {
	var list strings.Builder
	for _, form := range []string{"", aligned, nothrow, aligned + nothrow, "m", "m" + aligned} {
		list.WriteString("free=_ZdlPv" + form + ",free=_ZdaPv" + form + ",")
	}
	return list.String()
}

// rustShims stand between Rust code and whichever allocator it uses.
var rustShims = []string{
	"__rust_alloc", "__rust_alloc_zeroed", "__rust_realloc", "__rust_dealloc",
	"__rdl_alloc", "__rdl_alloc_zeroed", "__rdl_realloc", "__rdl_dealloc",
	"__rg_alloc", "__rg_alloc_zeroed", "__rg_realloc", "__rg_dealloc",
}

// unwinders are symbols that a file uses if exceptions or panics pass through its code.
var unwinders = []string{"__gxx_personality_v0", "__cxa_throw", "_Unwind_Resume", "rust_eh_personality"}

// dynamicLinker marks glibc's ld.so, whose minimal malloc serves only until libc is loaded.
const dynamicLinker = "_rtld_global"
