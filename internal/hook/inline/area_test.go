package inline

import (
	"testing"

	"github.com/allocprof/allocprof/internal/process/proc"
)

func TestFindRoom(t *testing.T) {
	const mib, size, reach = 1 << 20, 1 << 16, 64 << 20
	code := span{1000 * mib, mib}
	at := func(start, end uint64, path string) proc.Mapping {
		return proc.Mapping{Start: start * mib, End: end * mib, Path: path}
	}
	for name, c := range map[string]struct {
		mappings []proc.Mapping
		want     uint64
	}{
		"nearest below":       {[]proc.Mapping{at(980, 990, ""), at(999, 1002, ""), at(1010, 1011, "")}, 999*mib - size},
		"above, if it must":   {[]proc.Mapping{at(500, 1002, ""), at(1010, 1011, "")}, 1002 * mib},
		"not in a heap's way": {[]proc.Mapping{at(500, 1002, ""), at(1003, 1004, "[heap]"), at(2000, 2001, "")}, 0},
		"out of reach":        {[]proc.Mapping{at(500, 1500, ""), at(2000, 2001, "")}, 0},
	} {
		if got, ok := findRoom(c.mappings, code, size, reach); got != c.want || ok != (c.want != 0) {
			t.Errorf("%s: got %#x, %v; want %#x", name, got, ok, c.want)
		}
	}
}
