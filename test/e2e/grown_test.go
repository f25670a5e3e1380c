package e2e

import (
	"math"
	"regexp"
	"strconv"
	"testing"
)

func TestRetainersSplitWhatIsFromBeforeTheAttach(t *testing.T) {
	t.Parallel()
	program := start(t, build(t, "grown.c", "libjemalloc.so.2"))
	s := attach(t, program.Process.Pid, exact(4096, "-retainers")...)
	program.Advance("done")
	s.stop()
	parts := regexp.MustCompile(`\[before attach\]: .* = about (\S+) MiB live blocks \+ (\S+) MiB kept by the allocator \+ (\S+) MiB other`).FindStringSubmatch(s.log())
	if parts == nil {
		t.Fatalf("no split:\n%s", s.log())
	}
	for i, want := range []float64{10, 30, 20} {
		if got, _ := strconv.ParseFloat(parts[i+1], 64); math.Abs(got-want) > 4 {
			t.Errorf("want 10, 30 and 20 MiB:\n%s", s.log())
		}
	}
}
