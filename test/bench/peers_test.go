package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// leakScript is the usual way to find leaks with bpftrace. Output flows only once all probes are live.
const leakScript = `
uprobe:%[1]s:malloc { @asked[tid] = arg0; }
uretprobe:%[1]s:malloc /@asked[tid]/ { @size[retval] = @asked[tid]; @stack[retval] = ustack; delete(@asked[tid]); }
uprobe:%[1]s:free /@size[arg0]/ { delete(@size[arg0]); delete(@stack[arg0]); }
interval:ms:100 /!@said/ { @said = 1; printf("probes are live\n"); }`

// attachBpftrace traces a process's private libc until the test ends.
func attachBpftrace(t *testing.T, pid int, libc string) {
	cmd := exec.Command(testenv.Tool(t, "bpftrace"), "-B", "line", "-p", strconv.Itoa(pid), "-e", fmt.Sprintf(leakScript, libc))
	cmd.Env = append(os.Environ(), "BPFTRACE_MAP_KEYS_MAX=262144", "BPFTRACE_MAX_MAP_KEYS=262144")
	startUntil(t, &cmd.Stdout, func() {
		cmd.Stderr = cmd.Stdout
		testenv.Start(t, cmd)
	}, "probes are live")
}

// quietly goes before a command whose summary would land in a table.
var quietly = []string{"sh", "-c", `exec "$@" 2>/dev/null`, "sh"}

func underHeaptrack(t *testing.T, command ...string) []string {
	return slices.Concat(quietly, []string{testenv.Tool(t, "heaptrack"), "-o", filepath.Join(t.TempDir(), "trace")}, command)
}

// onJemalloc runs a command with jemalloc, whose profiler samples every 512 KiB as allocprof does.
// A jemalloc that was built without its profiler aborts.
func onJemalloc(t *testing.T, profiled bool, command ...string) []string {
	return slices.Concat([]string{"env", "LD_PRELOAD=" + testenv.Library(t, "libjemalloc.so.2"),
		fmt.Sprintf("MALLOC_CONF=abort_conf:true,prof:%t", profiled)}, command)
}

// privateLibraries returns a folder of copies, so that a probe on one reaches no other program.
func privateLibraries(t *testing.T, names ...string) string {
	folder := t.TempDir()
	for _, name := range names {
		testenv.Copy(t, testenv.Library(t, name), folder)
	}
	return folder
}

func startProgram(t *testing.T, command ...string) *testenv.Program {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir = t.TempDir()
	return testenv.StartProgram(t, cmd)
}
