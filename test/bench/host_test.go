package bench

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/test/blackbox"
)

// host is a private host, with a shell that takes commands.
type host struct {
	t       testing.TB
	shell   *testenv.Program
	orders  io.Writer
	root    string
	address string
}

func newHost(t testing.TB, binaries ...string) *host {
	cmd, root := blackbox.PrivateHost(t, "echo ready; exec sh /dev/fd3", append(binaries, *allocprof)...)
	from, to, err := os.Pipe()
	check(t, err)
	defer from.Close()
	t.Cleanup(func() { to.Close() })
	check(t, os.Symlink("/proc/self/fd/3", filepath.Join(root, "dev/fd3")))
	cmd.ExtraFiles = []*os.File{from}
	return &host{t: t, shell: testenv.StartProgram(t, cmd), orders: to, root: root, address: testenv.FreeAddress(t)}
}

// do runs commands in the host's shell, and returns what they print.
func (h *host) do(format string, args ...any) string {
	h.t.Helper()
	fmt.Fprintf(h.orders, format+"\necho done\n", args...)
	return strings.TrimSpace(h.shell.Await("done"))
}

func number(t testing.TB, text string) float64 {
	t.Helper()
	value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	check(t, err)
	return value
}

// startTenants starts processes of testdata/tenant.c, called name. Their PIDs go in $name and $tenants.
func (h *host) startTenants(count int, name, kind, environment string) {
	h.do(`cp /tenant /%[2]s; for i in $(seq %[1]d); do %[4]s %[2]s %[3]s & %[2]s="$%[2]s $!"; tenants="$tenants $!"; done`,
		count, name, kind, environment)
}

// startChurn starts 5 short-lived processes a second.
func (h *host) startChurn() {
	h.do(`cp /tenant /brief; (until [ -e /stop ]; do brief brief & sleep 0.2; done; wait) & churn=$!`)
}

func (h *host) stopTenants() { h.do(`touch /stop; kill $tenants; wait $tenants $churn`) }

// profileAll returns once `allocprof -all` has attached. Its PID is $profiler.
func (h *host) profileAll(flags string) {
	h.do(`/%s -all -listen %s %s >/log 2>&1 & profiler=$!
		until grep -q 'allocprof: attached' /log || [ ! -e /proc/$profiler/exe ]; do sleep 0.05; done`, filepath.Base(*allocprof), h.address, flags)
	if log := h.do("cat /log"); !strings.Contains(log, attached) {
		h.t.Fatal(log)
	}
}

// scrape returns a function that sums series of /metrics as it is now.
func (h *host) scrape() func(name string, labelParts ...string) float64 {
	h.t.Helper()
	return scrape(h.t, h.address)
}

func scrape(t testing.TB, address string) func(name string, labelParts ...string) float64 {
	t.Helper()
	page := blackbox.Get(t, address, "/metrics")
	return func(name string, parts ...string) float64 { return blackbox.Metric(t, page, name, parts...) }
}
