package blackbox

import (
	"os"
	"regexp"
	"testing"
)

// Recipe returns a value for -allocator from the manual. The test must run in a folder of test/.
func Recipe(t testing.TB, name string) string {
	t.Helper()
	manual, err := os.ReadFile("../../docs/allocators.md")
	found := regexp.MustCompile(`\s` + name + `='([^']+)'`).FindSubmatch(manual)
	if found == nil {
		t.Fatalf("the manual has no recipe for %s (%v)", name, err)
	}
	return string(found[1])
}
