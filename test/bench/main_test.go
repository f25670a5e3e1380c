package bench

import (
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
)

var (
	allocprof = flag.String("allocprof", "", "the absolute `path` of the binary to measure; without it nothing runs")
	scale     = flag.Float64("scale", 1, "multiplies the number of rounds, and the time that a host runs")
)

const mib = 1 << 20

// hookLibrary is what a service preloads.
const hookLibrary = "../../internal/hook/inline/liballocprof_" + runtime.GOARCH + ".so"

func TestMain(m *testing.M) {
	if flag.Parse(); *allocprof == "" {
		return
	}
	if os.Geteuid() != 0 {
		log.Fatal("the benchmarks place probes: run them as root")
	}
	// These would change who runs the programs, and send build IDs over the network.
	for _, name := range []string{"SUDO_UID", "SUDO_GID", "SUDO_USER", "DEBUGINFOD_URLS"} {
		os.Unsetenv(name)
	}
	fmt.Println(machine())
	m.Run()
}

func machine() string {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		log.Fatal(err)
	}
	model := runtime.GOARCH
	if cpus, _ := fs.CPUInfo(); len(cpus) > 0 && cpus[0].ModelName != "" {
		model = cpus[0].ModelName
	}
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	load, _ := os.ReadFile("/proc/loadavg")
	return fmt.Sprintf("%s, %d cores, Linux %s. Load at the start: %s. Ranges are 95%% confidence intervals.",
		model, runtime.NumCPU(), strings.TrimSpace(string(kernel)), strings.Fields(string(load))[0])
}

// rounds scales a count. A confidence interval needs two.
func rounds(usual int) int { return max(int(float64(usual)**scale), 2) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// heading starts a table.
func heading(title string, columns ...string) {
	fmt.Printf("\n%s\n\n", title)
	row(columns...)
	fmt.Println("|" + strings.Repeat("---|", len(columns)))
}

func row(cells ...string) { fmt.Println("|", strings.Join(cells, " | "), "|") }

// targets starts a table of atMost and atLeast rows.
func targets() { heading("Targets:", "What", "Measured", "Target", "Met") }

func atMost(what string, got estimate, limit float64, unit string) {
	row(what, got.in(unit), "at most "+exactly(limit).in(unit), verdict(limit-got.mean, got.margin))
}

func atLeast(what string, got estimate, limit float64, unit string) {
	row(what, got.in(unit), "at least "+exactly(limit).in(unit), verdict(got.mean-limit, got.margin))
}

func verdict(room, margin float64) string {
	switch {
	case room >= margin:
		return "yes"
	case room >= 0:
		return "yes, but within the noise"
	case room >= -margin:
		return "**no**, but within the noise"
	}
	return "**no**"
}

// round runs work, and ends the processes that it started.
func round(t *testing.T, work func(t *testing.T)) {
	if !t.Run("round", work) {
		t.FailNow()
	}
}
