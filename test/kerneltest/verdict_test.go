package main

import (
	"strings"
	"testing"
)

const goodConsole = `ok    kernel       Linux 6.12.1 on x86_64
ok    uprobes      attach by multi perf
--- PASS: TestFork (1.00s)
    --- PASS: TestFork/inline (0.50s)
guest: finished with status 0
`

func TestOnlyAWholeRunPasses(t *testing.T) {
	suites := []suite{{"e2e", []string{"TestFork/inline"}}}
	if summary, err := judge(goodConsole, "multi perf", suites); err != nil || !strings.Contains(summary, "2 tests and subtests on Linux 6.12.1") {
		t.Fatalf("got %q, %v", summary, err)
	}
	for _, c := range []struct{ old, new, complaint string }{
		{"PASS: TestFork/", "SKIP: TestFork/", "SKIP TestFork/inline"},
		{"PASS: TestFork ", "FAIL: TestFork ", "FAIL TestFork"},
		{"Fork/inline", "Fork/uprobe", "no test of e2e ran"},
		{"multi perf", "perf", `attach by "perf"`},
		{"status 0", "status 1", "did not finish"},
		{"guest: finished with status 0", "Kernel panic", "did not finish"},
	} {
		_, err := judge(strings.Replace(goodConsole, c.old, c.new, 1), "multi perf", suites)
		if err == nil || !strings.Contains(err.Error(), c.complaint) {
			t.Errorf("with %q: got %v, want %q", c.new, err, c.complaint)
		}
	}
}
