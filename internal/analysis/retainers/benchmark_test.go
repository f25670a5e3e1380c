package retainers

import (
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func BenchmarkAnalyze(b *testing.B) {
	testenv.Root(b)
	binary := testenv.Build(b, "testdata/many.c")
	for _, l := range append(libraries, library{glibc, ""}) {
		for _, blocks := range []int{1_000_000, 10_000_000} {
			b.Run(l.allocator+"/"+strconv.Itoa(blocks), func(b *testing.B) {
				program := testenv.StartProgram(b, preloaded(b, l.file, binary, strconv.Itoa(blocks)))
				benchmarkAnalyze(b, program.Process.Pid, l.allocator, blocks)
			})
		}
	}
}

func benchmarkAnalyze(b *testing.B, pid int, allocator string, blocks int) {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		b.Fatal(err)
	}
	defer self.Close()
	debug.FreeOSMemory()
	if err := os.WriteFile("/proc/self/clear_refs", []byte("5"), 0); err != nil { // resets VmHWM
		b.Fatal(err)
	}
	var result *Result
	for b.Loop() {
		if result = mustAnalyze(b, pid, Options{}); result.Total.Objects < float64(blocks) || result.Allocator != allocator {
			b.Fatal(reportOf(result))
		}
	}
	status, _ := self.Status()
	peak, _ := strconv.ParseFloat(strings.TrimSuffix(status["VmHWM"], " kB"), 64)
	b.ReportMetric(peak/1024, "peak-MiB")
	b.ReportMetric(float64(result.RSS>>20), "target-MiB")
	b.ReportMetric(peak*1024/float64(result.RSS), "peak/target")
	b.ReportMetric(float64(result.Pause.Milliseconds()), "pause-ms")
	b.ReportMetric(result.Pause.Seconds()/float64(result.RSS)*(1<<30), "pause-s/GiB")
}
