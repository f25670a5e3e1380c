package retainers

import (
	"bytes"
	"debug/elf"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/model/holder"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/symbolize"
)

func gcore(t *testing.T, pid int) string {
	t.Helper()
	testenv.Tool(t, "gcore")
	prefix := filepath.Join(t.TempDir(), "core")
	testenv.Run(t, "gcore", "-o", prefix, fmt.Sprint(pid))
	return fmt.Sprint(prefix, ".", pid)
}

// startToCrash runs a program in a folder of its own, and returns a function that has the kernel dump it there.
func startToCrash(t *testing.T, binary string, args ...string) (pid int, crash func() string) {
	t.Helper()
	testenv.Root(t)
	if pattern, _ := os.ReadFile("/proc/sys/kernel/core_pattern"); bytes.ContainsAny(pattern, "|@/") {
		t.Logf("core_pattern sends the kernel's cores elsewhere, so gcore stands in")
		pid = start(t, binary, args...).Process.Pid
		return pid, func() string { return gcore(t, pid) }
	}
	cmd := exec.Command(binary, args...)
	cmd.Dir = t.TempDir()
	program := testenv.StartProgram(t, cmd)
	return program.Process.Pid, func() string {
		if err := unix.Prlimit(program.Process.Pid, unix.RLIMIT_CORE, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}, nil); err != nil {
			t.Fatal(err)
		}
		program.Process.Signal(syscall.SIGABRT)
		program.Wait()
		cores, _ := filepath.Glob(filepath.Join(cmd.Dir, "*"))
		if len(cores) != 1 {
			t.Fatalf("the kernel wrote %q", cores)
		}
		return cores[0]
	}
}

func mustAnalyzeCore(t *testing.T, path, sysroot string) *Result {
	t.Helper()
	result, err := AnalyzeCore(t.Context(), path, sysroot, symbolize.Options{})
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestACoreGivesTheSameReport(t *testing.T) {
	holders := testenv.Build(t, "testdata/holders.c")
	for name, command := range map[string][]string{
		"threads": {holders, "sbrk"}, "types": {testenv.Build(t, "testdata/types.c")}, "jemalloc": {testenv.Build(t, "testdata/types.c", "libjemalloc.so.2")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pid, crash := startToCrash(t, command[0], command[1:]...)
			live := mustAnalyze(t, pid, Options{})
			cores := []func() string{crash}
			// gcore writes out every untouched page, of which holders.c has a GiB.
			if name != "threads" {
				cores = []func() string{func() string { return gcore(t, pid) }, crash}
			}
			for _, dump := range cores {
				got := mustAnalyzeCore(t, dump(), "")
				if holder.Table(got.Roots, false) != holder.Table(live.Roots, false) || got.Total != live.Total ||
					got.PID != pid || got.Comm != live.Comm || got.Allocator != live.Allocator || len(got.Notes) > 0 {
					t.Errorf("the core has\n%s\nand the process\n%s", reportOf(got), reportOf(live))
				}
			}
		})
	}
}

func writeFile(t *testing.T, contents []byte) string {
	path := filepath.Join(t.TempDir(), "core")
	if err := os.WriteFile(path, contents, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// reportOrError is what the user sees.
func reportOrError(t *testing.T, path, sysroot string) string {
	result, err := AnalyzeCore(t.Context(), path, sysroot, symbolize.Options{})
	if err != nil {
		return err.Error()
	}
	return reportOf(result)
}

func TestACoreSaysWhatItLacks(t *testing.T) {
	t.Parallel()
	binary := testenv.Build(t, "testdata/types.c")
	pid, crash := startToCrash(t, binary)
	byGcore, _ := os.ReadFile(gcore(t, pid))
	path := crash()
	whole, _ := os.ReadFile(path)
	check := func(what, got string, want ...string) {
		t.Helper()
		for _, text := range want {
			if !strings.Contains(got, text) {
				t.Errorf("%s: no %q in:\n%s", what, text, got)
			}
		}
	}
	for _, contents := range [][]byte{whole, byGcore} {
		for _, size := range []int{100, len(contents) / 4, len(contents) * 2 / 3, len(contents) - 100<<10} {
			got := reportOrError(t, writeFile(t, contents[:size]), "")
			if check("cut", got, "cut short"); strings.Contains(got, "corrupt") || strings.Contains(got, "cannot be walked") || strings.Contains(got, Unreachable) || strings.Contains(got, "unreachable: ") {
				t.Errorf("cut at %d:\n%s", size, got)
			}
		}
	}
	check("empty", reportOrError(t, writeFile(t, nil), ""), "ulimit -c")
	check("packed", reportOrError(t, writeFile(t, []byte("\x28\xb5\x2f\xfd")), ""), "zstd -d")
	check("program", reportOrError(t, binary, ""), "not a core")
	check("absent", reportOrError(t, path+"x", ""), "check the path")

	want, elsewhere := mustAnalyzeCore(t, path, "").Root("g_server").Retained, t.TempDir()
	if err := os.Rename(binary, filepath.Join(elsewhere, filepath.Base(binary))); err != nil {
		t.Fatal(err)
	}
	check("no program", reportOrError(t, path, ""), "the executable is missing", binary+" is not there", "-sysroot", "types+0x", "unreachable: 0 B")
	if err := os.Rename(testenv.Build(t, "testdata/types.c", "-O1"), binary); err != nil {
		t.Fatal(err)
	}
	check("rebuilt", reportOrError(t, path, ""), binary+" is of another build")
	if result := mustAnalyzeCore(t, path, elsewhere); result.Root("g_server").Retained != want || len(result.Notes) > 0 {
		t.Errorf("with a sysroot:\n%s", reportOf(result))
	}
}

func TestAFilteredCore(t *testing.T) {
	t.Parallel()
	binary := testenv.Build(t, "testdata/undumped.c")
	for filter, want := range map[string]string{"0x32": "it was filtered", "0x31": "leaves out 1.0 MiB of writable memory"} {
		pid, crash := startToCrash(t, binary)
		if err := os.WriteFile(fmt.Sprintf("/proc/%d/coredump_filter", pid), []byte(filter), 0); err != nil {
			t.Fatal(err)
		}
		for _, path := range []string{gcore(t, pid), crash()} {
			if got := reportOrError(t, path, ""); !strings.Contains(got, want) || strings.Contains(got, Unreachable) {
				t.Errorf("with %s, want %q:\n%s", filter, want, got)
			}
		}
	}
}

// Whatever byte of its headers and notes is damaged, a core gives a report or an error.
func TestDamagedCore(t *testing.T) {
	t.Parallel()
	_, crash := startToCrash(t, testenv.Build(t, "testdata/undumped.c", "-g0"))
	whole, _ := os.ReadFile(crash())
	parsed, err := elf.NewFile(bytes.NewReader(whole))
	if err != nil {
		t.Fatal(err)
	}
	notes, path := parsed.Progs[0], writeFile(t, nil)
	random, refused := rand.New(rand.NewPCG(5, 6)), 0
	for i := range 60 {
		contents := bytes.Clone(whole)
		for range 4 {
			at := random.IntN(64 + 56*len(parsed.Progs))
			if i%2 == 0 {
				at = int(notes.Off + random.Uint64N(min(notes.Filesz, 2048)))
			}
			contents[at] = byte(random.Uint32())
		}
		os.WriteFile(path, contents, 0o600)
		if _, err := AnalyzeCore(t.Context(), path, "", symbolize.Options{}); err != nil {
			refused++
		}
	}
	if refused == 0 || refused == 60 {
		t.Errorf("%d of 60 were refused", refused)
	}
}
