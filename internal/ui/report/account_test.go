package report

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

func TestAccountAddsUpAndSurvivesItsFile(t *testing.T) {
	run := reporttest.Mapper()
	saved, err := Open(run.Save(t, "mapper.pb.gz"))
	if err != nil {
		t.Fatal(err)
	}
	account := AccountOf(model.Take(run))
	if fromFile := AccountOf(saved[0]); !reflect.DeepEqual(account, fromFile) {
		t.Errorf("the run has %+v, and its file %+v", account, fromFile)
	}
	var bytes, change float64
	for _, part := range account.Parts {
		if !part.Inner {
			bytes, change = bytes+part.Bytes, change+part.Change
		}
	}
	if bytes != 161<<20 || change != 61<<20 || account.Total.Bytes != bytes || account.Total.Change != change {
		t.Errorf("the parts come to %v and %+v: %+v", bytes, change, account)
	}
}

func TestEachCause(t *testing.T) {
	const grown, pages = 64 << 20, 64 << 20 / reporttest.Interval
	for _, c := range []struct {
		hook        string
		memory      aggregate.Memory
		live        uint64
		now         aggregate.Usage
		cause, next string
	}{
		{"inline", aggregate.HeapMemory, grown, aggregate.Usage{Anon: grown}, "allocated by keep (shop.c:10): likely a leak", "retainers -p 7"},
		{"inline", aggregate.HeapMemory, grown / 8, aggregate.Usage{Anon: grown}, "likely fragmentation", "retainers -p 7"},
		{"inline", aggregate.HeapMemory, 0, aggregate.Usage{Anon: grown}, "blocks from before the attach", "retainers -p 7"},
		{"inline", aggregate.JavaHeap, 0, aggregate.Usage{Anon: grown}, "in the Java heap, whose", "jcmd 7 "},
		{"inline", aggregate.JavaSharedHeap, 0, aggregate.Usage{Shared: grown}, "in the Java heap, whose", "jcmd 7 "},
		{aggregate.NoHook, aggregate.HeapMemory, 0, aggregate.Usage{Anon: grown}, "allocator's pages: a leak or fragmentation", "-p 7 -hook inline"},
		{"inline", aggregate.StackMemory, 0, aggregate.Usage{Anon: grown, Threads: 9}, "likely threads, of which it has 9 more", ""},
		{"inline", aggregate.SharedMemory, 0, aggregate.Usage{Shared: grown}, "shared mapping", ""},
		{"inline", "", 0, aggregate.Usage{File: grown}, "likely no leak", ""},
		{"inline", "", 0, aggregate.Usage{File: grown, Anon: grown - 1<<20}, "64 MiB in mapped files as its largest part", "retainers"},
		{"inline", "", 2 * grown, aggregate.Usage{File: grown}, "see the rows", "retainers"},
		{"inline", "", 0, aggregate.Usage{Anon: grown}, "no fault to show", ""},
		{"inline", "", grown, aggregate.Usage{Anon: 1 << 20}, "not grown", ""},
	} {
		run := reporttest.New()
		p := run.Heap.Start(aggregate.ProcessInfo{PID: 7, Comm: "app", Hook: c.hook})
		p.Measure(aggregate.Usage{})
		if c.memory != "" {
			run.Touch(p, pages, c.memory, "keep", "main")
		}
		if c.live > 0 {
			run.Alloc(p, c.live, "keep", "main")
			p.Free(run.Alloc(p, grown, "discard", "main"), time.Time{})
		}
		p.Measure(c.now)
		if got := AccountOf(model.Take(run)); !strings.Contains(got.Cause, c.cause) || !strings.Contains(got.Next, c.next) {
			t.Errorf("%+v gives %q and %q", c, got.Cause, got.Next)
		}
	}
}

func TestPagesFromBeforeTheHookAreNoFragmentation(t *testing.T) {
	run := reporttest.New()
	p := run.Start(7, "app")
	p.Measure(aggregate.Usage{})
	run.Touch(p, 1024, aggregate.HeapMemory, "leak", "main")
	p.UnhookPages()
	p.Measure(aggregate.Usage{Anon: 1024 * reporttest.Interval})
	var text strings.Builder
	if (Options{}).Summary(&text, run); strings.Contains(text.String(), "free, but kept") || !strings.Contains(text.String(), "#1  leak") {
		t.Errorf("the summary is\n%s", &text)
	}
}

func TestProcessesThatRanInTurnAreNotAddedUp(t *testing.T) {
	run := reporttest.New()
	for pid := range uint64(3) {
		p := run.Start(int(pid+1), "job")
		p.Measure(aggregate.Usage{})
		p.Measure(aggregate.Usage{Anon: (40 + pid) << 20})
		p.Exit()
	}
	got := AccountOf(model.TakeWith(run, aggregate.SnapshotOptions{Resident: true, LiveAtExit: true}))
	if got.Of != "job (3)" || got.Total.Bytes != 42<<20 || len(got.Notes) != 1 {
		t.Errorf("the account is %+v", got)
	}
}

func TestPeakThatWasFreedAtTheExit(t *testing.T) {
	for _, files := range []uint64{0, 8 << 20} {
		run := reporttest.New()
		p := run.Start(7, "python3")
		p.Measure(aggregate.Usage{})
		block := run.Alloc(p, 64<<20, "keep", "main")
		run.Tick()
		p.Free(block, time.Time{})
		p.Measure(aggregate.Usage{Anon: 1 << 20, File: files})
		p.Exit()
		got := AccountOf(model.TakeWith(run, aggregate.SnapshotOptions{Resident: true, LiveAtExit: true})).Cause
		if !strings.Contains(got, "peaked at 64 MiB, most of it allocated by keep (shop.c:10)") {
			t.Errorf("with %d bytes of files: %q", files, got)
		}
	}
}
