package loader

import (
	"fmt"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/allocprof/allocprof/internal/testenv"
)

// samplePages starts a program of testdata, and samples its pages.
func samplePages(t *testing.T, source string, interval uint64) (*Sampler, *testenv.Program) {
	testenv.Root(t)
	program := testenv.StartProgram(t, exec.Command(testenv.Build(t, source)))
	s, err := Load(Config{Interval: interval, Pages: true})
	must(t, err)
	t.Cleanup(func() { s.Close() })
	blind, err := s.StartPages()
	must(t, err)
	must(t, blind)
	must(t, s.Follow(program.Process.Pid))
	must(t, s.SamplePages(program.Process.Pid))
	return s, program
}

func TestOnlyPagesThatAChildStillMapsAreCopies(t *testing.T) {
	s, program := samplePages(t, "testdata/fork_copy.c", 16<<10)
	var start, end uint64
	_, err := fmt.Sscan(program.Advance("done"), &start, &end)
	must(t, err)
	var actual []uint64
	s.Drain(time.Now(), func(event Event) {
		pages, ok := event.(*Pages)
		if !ok || pages.Start < start || pages.Start >= end {
			return
		}
		if pages.Change != PagesCopied {
			t.Errorf("the page at offset %#x has change %d, expected PagesCopied", pages.Start-start, pages.Change)
		}
		actual = append(actual, pages.Start)
	})
	slices.Sort(actual)
	expected := slices.Collect(s.PageSelection().Within(start, (start+end)/2))
	if len(expected) == 0 || !slices.Equal(actual, expected) {
		t.Errorf("the sampled pages are %#x, expected %#x", actual, expected)
	}
}

func TestUsageAtExitIncludesPerCPURemainders(t *testing.T) {
	s, program := samplePages(t, "testdata/every_cpu.c", MaxInterval)
	program.Advance("done")

	// smaps_rollup walks the page tables, so it is exact on every kernel.
	process, err := procfs.NewProc(program.Process.Pid)
	must(t, err)
	expected, err := process.ProcSMapsRollup()
	must(t, err)
	must(t, program.Process.Kill())
	program.Wait()
	var actual Usage
	s.Drain(time.Now(), func(event Event) {
		if change, ok := event.(*ProcessEvent); ok && change.Change == Exited {
			actual = change.Usage
		}
	})
	if total := actual.Anon + actual.Shared + actual.File; total != expected.Rss {
		t.Errorf("the usage at exit is %+v, %d bytes in all; expected %d", actual, total, expected.Rss)
	}
}
