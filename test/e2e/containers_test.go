package e2e

import (
	"bytes"
	"debug/elf"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook/inline"
	"github.com/allocprof/allocprof/internal/testenv"
)

const (
	hookTestdata = "../../internal/hook/inline/testdata/"
	// workerCount is the number of short-lived children in forkWorkers. Each allocates 1 MiB.
	workerCount = 100
)

var forkWorkers = fmt.Sprint("storm:", mib, ":", workerCount)

// checkWorkers requires every worker's block, from rings alone.
func checkWorkers(t *testing.T, got samples, log string) {
	t.Helper()
	workers := got.under("allocate_once")
	checkWhole(t, workers)
	if allocated := workers.total("alloc_space"); allocated != workerCount*mib || strings.Contains(log, "has no ring") {
		t.Errorf("%d bytes of %d workers were seen:\n%s", allocated, workerCount, log)
	}
}

func TestCommandInAContainerHasRings(t *testing.T) {
	launcher, server := testenv.Build(t, hookTestdata+"launcher.c"), testenv.Build(t, hookTestdata+"rounds.c")
	result, got := launch(t, nil, launcher, "network", "container-filter", "--", server, forkWorkers)
	checkWorkers(t, got, result.stderr)
}

func TestPreloadedContainerHasRingsWithTheUnitsPrivileges(t *testing.T) {
	launcher, server := testenv.Build(t, hookTestdata+"launcher.c"), testenv.Build(t, hookTestdata+"rounds.c")
	// As with a container runtime, the hook is loaded only after the filter, and /dev/shm is private.
	script := `mount -t tmpfs none /dev/shm; library=$LD_PRELOAD; unset LD_PRELOAD
		exec "$0" network container-filter -- /usr/bin/env LD_PRELOAD=$library "$@"`
	program := startPreloaded(t, "unshare", "--mount", "sh", "-ec", script, launcher, server, forkWorkers)
	setpriv := strings.Fields(strings.TrimPrefix(withOnly(unitSettings(t, shippedUnit, "CapabilityBoundingSet")), "/"))
	cmd := exec.Command(setpriv[0], append(setpriv[1:], launcher, "no-setns", "--", allocprof(t))...)
	cmd.Dir = t.TempDir()
	s := attachWith(t, cmd, program.Process.Pid)
	program.Advance("done")
	checkWorkers(t, s.stop(), s.log())
}

func TestProcessInAUserNamespaceHasRings(t *testing.T) {
	server := testenv.Build(t, hookTestdata+"rounds.c")
	openFolder(t) // lets other users traverse the test's temporary directory
	for name, flags := range map[string]uintptr{"host network": 0, "own network": syscall.CLONE_NEWNET} {
		t.Run(name, func(t *testing.T) {
			cmd, mapping := exec.Command(server, forkWorkers), []syscall.SysProcIDMap{{ContainerID: 0, HostID: 100000, Size: 1}}
			cmd.SysProcAttr = &syscall.SysProcAttr{
				Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | flags, UidMappings: mapping, GidMappings: mapping,
				Credential: &syscall.Credential{NoSetGroups: true},
			}
			program := testenv.StartProgram(t, cmd)
			s := attach(t, program.Process.Pid, "-hook", "inline")
			program.Advance("done")
			checkWorkers(t, s.stop(), s.log())
		})
	}
}

func TestProcessWithoutARingLosesNoSampleAndSaysWhy(t *testing.T) {
	launcher, server := testenv.Build(t, hookTestdata+"launcher.c"), testenv.Build(t, hookTestdata+"rounds.c")
	program := startPreloaded(t, launcher, "allow-list", "--", server, "leak:1048576:10")
	s := attach(t, program.Process.Pid)
	program.Advance("done")
	if live := s.stop().total("inuse_space"); live != 10*mib || !strings.Contains(s.log(), "its seccomp filter forbids") {
		t.Errorf("%d bytes are live, expected 10 MiB and a warning:\n%s", live, s.log())
	}
}

func TestForkedChildWithoutARingLosesNoSample(t *testing.T) {
	program := testenv.Build(t, hookTestdata+"confined.c")
	checkChild := func(t *testing.T, got samples, log, expectedReason string) {
		t.Helper()
		allocatedBytes := got.total("alloc_space")
		if allocatedBytes != 10*mib || strings.Contains(log, "missing") || !strings.Contains(log, expectedReason) {
			t.Errorf("%d bytes were seen, expected 10 MiB, no gap and the reason %q:\n%s", allocatedBytes, expectedReason, log)
		}
	}
	reasons := map[string]string{"filter": "its seccomp filter forbids", "chroot": "", "descriptor-limit": "too many open files", "file-limit": "file too large"}
	for restriction, expectedReason := range reasons {
		t.Run(restriction+"/command", func(t *testing.T) {
			result, got := launch(t, nil, program, restriction)
			checkChild(t, got, result.stderr, expectedReason)
		})
		t.Run(restriction+"/injected", func(t *testing.T) {
			parent := start(t, program, restriction, "pause")
			s := attach(t, parent.Process.Pid, "-hook", "inline")
			parent.Advance("done")
			checkChild(t, s.stop(), s.log(), expectedReason)
		})
	}
}

func TestChildThatExitsBeforeTheAttachIsReported(t *testing.T) {
	parent := start(t, testenv.Build(t, hookTestdata+"confined.c"), "chroot", "pause")
	s := attach(t, parent.Process.Pid, "-hook", "inline")
	s.freeze()
	parent.Advance("done")
	s.Process.Signal(syscall.SIGCONT)
	testenv.Eventually(t, "a warning about the child", func() bool { return strings.Contains(s.log(), "without sending a ring") })
	s.stop()
	if !strings.Contains(s.log(), "before its probes were live") {
		t.Errorf("expected a gap:\n%s", s.log())
	}
}

func TestUnprivilegedRunNamesAProcessWithoutARing(t *testing.T) {
	program := testenv.Build(t, hookTestdata+"rounds.c")
	// The program allocates, and then blocks on its input until allocprof has named it.
	script := `{ echo; until grep -q "could not send a ring.*rounds" log; do sleep 0.1; done; } |
		unshare -Urnm sh -c 'mount -t tmpfs none /dev/shm; "$0" leak:1048576:10; true' "$0"`
	cmd := nobodyRuns(t, "timeout", "60", "sh", "-c", `"$0" -- sh -c "$1" "$2" 2>log || { cat log; exit 1; }`, allocprof(t), script, program)
	if result := finish(t, cmd); result.status != 0 {
		t.Errorf("expected a warning that names the process, got %+v", result)
	}
}

func TestProcessCanUnmountItsOwnDevShm(t *testing.T) {
	script := `mount -t tmpfs none /dev/shm; echo ready; read line; umount /dev/shm; echo done; read line`
	program := start(t, "unshare", "--mount", testenv.Copy(t, "/bin/bash", t.TempDir()), "-ec", script)
	s := attach(t, program.Process.Pid, "-hook", "inline")
	program.Advance("done")
	s.stop()
}

func TestLibraryOfAnotherVersionIsLeftUnharmed(t *testing.T) {
	library := slices.Clone(inline.Library())
	file, err := objfile.Parse(bytes.NewReader(library), int64(len(library)), "liballocprof.so")
	if err != nil {
		t.Fatal(err)
	}
	for symbol := range file.Symbols(elf.SHT_DYNSYM) {
		if offset, ok := file.Offset(symbol.Addr); ok && string(symbol.Name) == "allocprof_abi" {
			library[offset]--
		}
	}
	program := startWithLibrary(t, library, testenv.Build(t, hookTestdata+"rounds.c"), "leak:1048576:10")
	checkRefusal(t, invoke(t, "-p", fmt.Sprint(program.Process.Pid)), "another version", "restart the service")
	program.Advance("done")
}
