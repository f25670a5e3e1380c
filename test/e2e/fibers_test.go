package e2e

import (
	"strings"
	"testing"
)

func TestPoolThatYieldsUnderUprobes(t *testing.T) {
	binary := build(t, "fibers.c")
	eachMechanism(t, func(t *testing.T, mechanism string) {
		flags := exact(1, "-hook", "uprobe", "-mechanism", mechanism, "-allocator", "malloc=pool_get, realloc=pool_grow, free=pool_put")
		result, got := launch(t, flags, binary)
		checkTruth(t, result.stdout, got, 1)
		for _, drop := range []string{"lost_free", "unseen_free", "unpaired_call"} {
			if strings.Contains(result.stderr, drop) {
				t.Errorf("%s was counted:\n%s", drop, result.stderr)
			}
		}
	})
}
