package allocator

import (
	"slices"
	"strings"
	"testing"
)

func TestParseFunctions(t *testing.T) {
	got, err := ParseFunctions(" malloc = get , pool_get( _ , size ),free=put(_,ptr,size), drop(ptr),new=make,\n" +
		"realloc=grow(_,ptr,count,size), posix_memalign=place, carve(pool,size), reset=clear(_,pool)")
	want := []Function{
		{Name: "get", Role: Alloc, SizeArg: 0, CountArg: -1, PointerArg: -1, OutArg: -1, PoolArg: -1},
		{Name: "pool_get", Role: Alloc, SizeArg: 1, CountArg: -1, PointerArg: -1, OutArg: -1, PoolArg: -1},
		{Name: "put", Role: Free, SizeArg: -1, CountArg: -1, PointerArg: 1, OutArg: -1, PoolArg: -1},
		{Name: "drop", Role: Free, SizeArg: -1, CountArg: -1, PointerArg: 0, OutArg: -1, PoolArg: -1},
		{Name: "make", Role: Alloc, SizeArg: 0, CountArg: -1, PointerArg: -1, OutArg: -1, PoolArg: -1, Throws: true},
		{Name: "grow", Role: Realloc, SizeArg: 3, CountArg: 2, PointerArg: 1, OutArg: -1, PoolArg: -1},
		{Name: "place", Role: Alloc, SizeArg: 2, CountArg: -1, PointerArg: -1, OutArg: 0, PoolArg: -1},
		{Name: "carve", Role: Alloc, SizeArg: 1, CountArg: -1, PointerArg: -1, OutArg: -1, PoolArg: 0},
		{Name: "clear", Role: Free, SizeArg: -1, CountArg: -1, PointerArg: 1, OutArg: -1, PoolArg: -1, Resets: true},
	}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func TestParseFunctionsErrors(t *testing.T) {
	for list, want := range map[string]string{
		"pool_get":               "malloc=NAME",
		"aloc=get":               `unknown kind "aloc"`,
		"malloc=":                "one symbol",
		"malloc=Pool::get":       "as nm prints it",
		"malloc=get free=put":    "a comma",
		"get(_,size":             `")"`,
		"get(bytes)":             `unknown argument "bytes"`,
		"get(size,size)":         "twice",
		"get(_,_,_,_,_,_,size)":  "first 6",
		"malloc=get(_)":          "the size",
		"free=put(_)":            "the block",
		"reset=clear(ptr)":       "the pool",
		"put(ptr,size)":          "ambiguous",
		"malloc=get(ptr,size)":   "takes no ptr",
		"free=put(ptr,out)":      "only an allocation",
		"malloc=same, free=same": "named twice",
	} {
		if _, err := ParseFunctions(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v, want an error with %q", list, err, want)
		}
	}
}

func FuzzParseFunctions(f *testing.F) {
	f.Add(standard)
	f.Add("get(_,count,size), free=put(_,ptr")
	f.Fuzz(func(t *testing.T, list string) {
		functions, _ := ParseFunctions(list)
		for _, f := range functions {
			if f.Name == "" || max(f.SizeArg, f.CountArg, f.PointerArg, f.OutArg) >= maxArgs ||
				(f.SizeArg < 0) != (f.Role == Free) || (f.PointerArg < 0) != (f.Role == Alloc) {
				t.Errorf("%q gives the impossible %+v", list, f)
			}
		}
	})
}
