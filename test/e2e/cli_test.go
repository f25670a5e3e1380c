package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

const nobody = 65534

// checkRefusal requires a failure with one line that holds all the parts, and nothing else.
func checkRefusal(t *testing.T, result outcome, parts ...string) {
	t.Helper()
	if result.status == 0 || result.stdout != "" || strings.Count(result.stderr, "\n") != 1 || !strings.HasPrefix(result.stderr, "allocprof: ") {
		t.Errorf("want one line and a failure, got %+v", result)
	}
	for _, part := range parts {
		if !strings.Contains(result.stderr, part) {
			t.Errorf("%q lacks %q", result.stderr, part)
		}
	}
}

func TestFaultsNameTheirRemedy(t *testing.T) {
	target := fmt.Sprint(start(t, build(t, "lives.c"), "steady").Process.Pid)
	stripped := build(t, "lives.c", "-static", "-s")
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	for args, parts := range map[string][]string{
		"":                {"-p PID"},
		target:            {"put -p"},
		"-p 2147483647":   {"no such process", "ps"},
		"-p no-such-name": {"no such process", "ps"},
		"-p 0":            {"not a PID"},
		"-p " + fmt.Sprint(os.Getpid()) + " -hook banana":                            {"-hook", "auto uprobe inline"},
		"-resident=false -p " + fmt.Sprint(start(t, stripped, "steady").Process.Pid): {"no allocator", "-allocator"},
		"-resident=false -hook uprobe -- " + stripped + " steady":                    {"no allocator", "-allocator"},
		"-resident=false -hook uprobe -- " + allocprof(t) + " -version":              {"Go program", "runtime/pprof"},
		"-hook none -resident=false -- echo":                                         {"nothing", "leave one out"},
		"-o - -- echo":                                                               {"corrupt", "a file of its own"},
		"-o /proc/self/fd/1 -- echo":                                                 {"corrupt", "a file of its own"},
		"-allocator malloc=nosuch -hook uprobe -- " + stripped + " steady":           {"nosuch", "spelling"},
		"-- no-such-program":                                                         {"not found", "PATH"},
		"-p " + target + " -interval lots":                                           {"-interval", "64k"},
		"-p " + target + " -budget 2":                                                {"-budget", "2%"},
		"-p " + target + " -every 5s":                                                {"-snapshots"},
		"-p " + target + " -o /proc/heap.pb.gz":                                      {"/proc/heap.pb.gz", "folder"},
		"-p " + target + " -o /":                                                     {"directory", "-o"},
		"-p " + target + " -listen " + taken.Addr().String():                         {"in use"},
	} {
		checkRefusal(t, invoke(t, strings.Fields(args)...), parts...)
	}
}

func TestAPprofUnderAnotherFormatsNameWarns(t *testing.T) {
	for name, warns := range map[string]bool{"heap.html": true, "heap.JSON": true, "heap.pb.gz": false} {
		file := filepath.Join(t.TempDir(), name)
		for _, args := range [][]string{{"-o", file, "--", build(t, "lives.c"), "steady"}, {"diff", "-o", name, file, file}} {
			if result := invoke(t, args...); result.status != 0 || strings.Contains(result.stderr, "`allocprof view -o ") != warns {
				t.Errorf("%q gave %+v", args, result)
			}
		}
	}
}

func TestARunWithNoSampleNamesItsProcess(t *testing.T) {
	eachHook(t, func(t *testing.T, hook string) {
		result, _ := launch(t, []string{"-hook", hook}, "true")
		if !strings.Contains(result.stderr, "Heap of true (") {
			t.Errorf("got %+v", result)
		}
	})
}

func TestANamedFunctionThatNoFileDefinesWarns(t *testing.T) {
	binary := build(t, "own_allocators.c", "-Wl,--defsym=pool_alias=pool_put")
	const right, wrong = "malloc=pool_get(_,size),free=pool_put,free=pool_alias", ",free=pool_putt,malloc=nosuch"
	for way, logOf := range map[string]func(t *testing.T, list string) string{
		"command": func(t *testing.T, list string) string {
			result, _ := launch(t, []string{"-allocator", list}, binary)
			return result.stderr
		},
		"attach": func(t *testing.T, list string) string {
			return attach(t, start(t, binary).Process.Pid, "-allocator", list).log()
		},
		"check": func(t *testing.T, list string) string {
			return invoke(t, "check", "-p", fmt.Sprint(start(t, binary).Process.Pid), "-allocator", list).stdout
		},
		"all": func(t *testing.T, list string) string {
			cmd, _ := privateHost(t, "mkfifo /in /out; own_allocators <>/in >/out & read ready </out; allocprof -all -d 1ms -allocator '"+list+"' >&2", binary)
			return finish(t, cmd).stderr
		},
	} {
		t.Run(way, func(t *testing.T) {
			if log := logOf(t, right+wrong); !strings.Contains(log, "-allocator names pool_putt, nosuch, which") {
				t.Errorf("want a warning of just the last two:\n%s", log)
			}
			if log := logOf(t, right); !strings.Contains(log, "own_allocators") || strings.Contains(log, "-allocator names ") {
				t.Errorf("want the process, and no warning:\n%s", log)
			}
		})
	}
}

func TestRefuses32BitProcess(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		return // few arm64 processors still run 32-bit code
	}
	cmd := exec.Command(testenv.Build(t, "testdata/pause32.S", "-m32", "-nostdlib", "-static"))
	testenv.Start(t, cmd)
	checkRefusal(t, invoke(t, "-p", fmt.Sprint(cmd.Process.Pid)), "32-bit")
}

// openFolder returns a folder that any user can work in.
func openFolder(t *testing.T) string {
	folder := t.TempDir()
	os.Chmod(filepath.Dir(folder), 0o755)
	os.Chmod(folder, 0o777)
	return folder
}

func TestCheckExaminesAProcess(t *testing.T) {
	pid := start(t, build(t, "lives.c", "libjemalloc.so.2"), "steady").Process.Pid
	result := invoke(t, "check", "-p", fmt.Sprint(pid, ",", start(t, build(t, "lives.c"), "steady").Process.Pid))
	if result.status != 0 || !strings.Contains(result.stdout, "jemalloc") || strings.Count(result.stdout, "uprobe hook") != 2 || !strings.Contains(result.stdout, "a trap takes") {
		t.Errorf("check gave %+v", result)
	}
}

func TestUnderSudoAllBelongsToTheCaller(t *testing.T) {
	eachHook(t, func(t *testing.T, hook string) {
		cmd := exec.Command(allocprof(t), "-hook", hook, "--", "id", "-u")
		cmd.Dir, cmd.Env = openFolder(t), append(os.Environ(), fmt.Sprint("SUDO_UID=", nobody), fmt.Sprint("SUDO_GID=", nobody))
		result := finish(t, cmd)
		files, _ := filepath.Glob(filepath.Join(cmd.Dir, "*"))
		var stat syscall.Stat_t
		if result.stdout != fmt.Sprintln(nobody) || len(files) != 1 || syscall.Stat(files[0], &stat) != nil || stat.Uid != nobody {
			t.Errorf("got %+v, and the files %v of user %d", result, files, stat.Uid)
		}
	})
}

func TestCommandKeepsItsStreamsAndStatus(t *testing.T) {
	eachHook(t, func(t *testing.T, hook string) {
		cmd := exec.Command(allocprof(t), "-hook", hook, "--", "sh", "-c", `cat; echo "$0" >&2; exit 7`, "a\xff b")
		cmd.Stdin = strings.NewReader("through\n")
		if result := finish(t, cmd); result.status != 7 || result.stdout != "through\n" || !strings.Contains(result.stderr, "a\xff b\n") {
			t.Errorf("got %+v", result)
		}
		if result := invoke(t, "-hook", hook, "--", "sh", "-c", "kill -SEGV $$"); result.status != 128+int(syscall.SIGSEGV) {
			t.Errorf("a crash gave %+v", result)
		}
	})
}

func TestSignalStopsTheCommandAndWritesTheResult(t *testing.T) {
	file := filepath.Join(t.TempDir(), "heap.pb.gz")
	cmd := exec.Command(allocprof(t), "-o", file, "--", build(t, "lives.c"), "steady")
	cmd.Stderr = new(strings.Builder)
	program := testenv.StartProgram(t, cmd)
	printed := program.Advance("done")
	program.Process.Signal(syscall.SIGTERM)
	if err := program.Wait(); err != nil {
		t.Fatalf("%v\n%s", err, cmd.Stderr)
	}
	checkTruth(t, printed, readProfile(t, file), mib)
}

func TestLastProfileIsKept(t *testing.T) {
	binary := build(t, "lives.c")
	for cause, signal := range map[string]syscall.Signal{"crash": syscall.SIGABRT, "killed": syscall.SIGKILL} {
		folder, program := t.TempDir(), start(t, binary, "crash", fmt.Sprint(int(signal)))
		run := attach(t, program.Process.Pid, "-postmortems", folder)
		program.Resume()
		run.wait()
		files, _ := filepath.Glob(filepath.Join(folder, "*"+cause+"*"))
		if len(files) != 1 || readProfile(t, files[0]).under("steady").total("inuse_space") != 4*mib {
			t.Errorf("%s: kept %v\n%s", cause, files, run.log())
		}
	}
}

func TestCostlyHookWarnsAndNamesTheRemedy(t *testing.T) {
	cmd := exec.Command(build(t, "service.c"), "hot")
	testenv.Start(t, cmd)
	testenv.Eventually(t, "libc to load", func() bool {
		maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", cmd.Process.Pid))
		return strings.Count(string(maps), "libc.so") > 3
	})
	run := attach(t, cmd.Process.Pid)
	testenv.Eventually(t, "the warning", func() bool { return strings.Contains(run.log(), "-hook inline") })
	if calls := run.metric("allocprof_calls_total"); calls == 0 {
		t.Error("no call was counted")
	}
}
