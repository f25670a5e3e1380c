package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/hook/inline"
	"github.com/allocprof/allocprof/internal/testenv"
)

// nobodyRuns returns a command of a user with no privilege and no home.
func nobodyRuns(t *testing.T, command ...string) *exec.Cmd {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir, cmd.SysProcAttr = openFolder(t), &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	cmd.Env = []string{"PATH=/usr/bin:/bin", "TMPDIR=" + cmd.Dir}
	return cmd
}

func profileAsNobody(t *testing.T, wrapper []string, command ...string) (outcome, samples) {
	cmd := nobodyRuns(t, append(append(wrapper, allocprof(t), "-o", "heap.pb.gz", "--"), command...)...)
	result := finish(t, cmd)
	if result.status != 0 || strings.Count(result.stderr, "root would add") != 1 {
		t.Fatalf("got %+v", result)
	}
	return result, readProfile(t, filepath.Join(cmd.Dir, "heap.pb.gz"))
}

func TestCommandNeedsNoPrivilege(t *testing.T) {
	t.Parallel()
	binary := build(t, "lives.c")
	for name, wrapper := range map[string][]string{"with ptrace": nil, "without": {build(t, "noptrace.c")}} {
		for _, command := range [][]string{{binary, "family"}, {binary, "exec"}, {"sh", "-c", binary + " family; true"}} {
			result, got := profileAsNobody(t, wrapper, command...)
			checkTruth(t, result.stdout, got, mib)
			if checkWhole(t, got.labelled("comm", "lives")); strings.Contains(result.stderr, "gap") {
				t.Errorf("%s, %v has a gap:\n%s", name, command, result.stderr)
			}
		}
	}
}

func TestWithoutPrivilegeALibraryNeverLendsItsNames(t *testing.T) {
	t.Parallel()
	first, second := build(t, "plugin.c", "-shared", "-fPIC"), build(t, "plugin.c", "-shared", "-fPIC", "-Dplugin_work=other_work")
	s := &session{t: t, address: testenv.FreeAddress(t)}
	cmd := nobodyRuns(t, allocprof(t), "-o", "heap.pb.gz", "-listen", s.address, "--", build(t, "reload.c"), first, second)
	cmd.Stderr = t.Output()
	program := testenv.StartProgram(t, cmd)
	s.heap()
	program.Resume()
	program.Wait()
	got := readProfile(t, filepath.Join(cmd.Dir, "heap.pb.gz"))
	for _, function := range []string{"plugin_work", "other_work"} {
		if checkWhole(t, got.under(function)); got.under(function).total("inuse_space") != mib {
			t.Errorf("%s holds %d bytes", function, got.under(function).total("inuse_space"))
		}
	}
}

func TestWithoutPrivilegeAlternatingLibrariesKeepTheirNames(t *testing.T) {
	t.Parallel()
	const roundCount = 1000
	first, second := build(t, "plugin.c", "-shared", "-fPIC"), build(t, "plugin.c", "-shared", "-fPIC", "-Dplugin_work=other_work")
	_, got := profileAsNobody(t, nil, build(t, "alternate.c"), first, second, fmt.Sprint(roundCount))
	for _, function := range []string{"plugin_work", "other_work"} {
		if bytes := got.under(function).total("alloc_space"); bytes != roundCount*mib {
			t.Errorf("%s allocated %d bytes, expected %d MiB", function, bytes, roundCount)
		}
	}
}

func TestWithoutPrivilegeAChildThatLacksTheHookIsNamed(t *testing.T) {
	t.Parallel()
	result, _ := profileAsNobody(t, nil, "sh", "-c", "env -i sleep 4; true")
	if !strings.Contains(result.stderr, "(sleep) is not profiled") {
		t.Errorf("the child is not named:\n%s", result.stderr)
	}
}

func TestWithoutPrivilegeChildrenInTurnAreNotAddedUp(t *testing.T) {
	t.Parallel()
	child := "dd if=/dev/zero of=/dev/null bs=64M count=1 status=none; "
	result, _ := profileAsNobody(t, nil, "sh", "-c", strings.Repeat(child+"sleep 0.1; ", 5)+child+"true")
	var peak float64
	_, line, _ := strings.Cut(result.stdout+result.stderr, "  peak ")
	if fmt.Sscanf(line, "%g MiB", &peak); peak < 64 || peak > 3*64 || strings.Contains(result.stderr, "runs on") {
		t.Errorf("got %+v", result)
	}
}

func TestWithoutPrivilegeAnEarlyBlockExplainsGrowth(t *testing.T) {
	t.Parallel()
	result, _ := profileAsNobody(t, nil, "sh", "-c", "for i in $(seq 25); do dd if=/dev/zero of=/dev/null bs=64M count=1 status=none; done")
	if strings.Contains(result.stderr, "while its hook saw") {
		t.Errorf("a block that was sampled is called unseen:\n%s", result.stderr)
	}
}

func TestOwnPreloadedProcessNeedsNoPrivilege(t *testing.T) {
	t.Parallel()
	target := nobodyRuns(t, build(t, "lives.c"), "family")
	library := filepath.Join(target.Dir, "liballocprof.so")
	if err := os.WriteFile(library, inline.Library(), 0o644); err != nil {
		t.Fatal(err)
	}
	target.Env = append(target.Env, "LD_PRELOAD="+library)
	program := testenv.StartProgram(t, target)
	s := attachWith(t, nobodyRuns(t, allocprof(t)), program.Process.Pid)
	program.Advance("forked")
	checkTruth(t, program.Advance("done"), s.stop(), mib)
}

func TestWhatNeedsPrivilegeSaysSo(t *testing.T) {
	t.Parallel()
	unprivileged := func(args ...string) outcome {
		return finish(t, nobodyRuns(t, append([]string{allocprof(t)}, args...)...))
	}
	binary := build(t, "lives.c")
	checkRefusal(t, unprivileged("-p", fmt.Sprint(start(t, binary, "steady").Process.Pid)), "permission denied", "sudo")
	checkRefusal(t, unprivileged("-p", fmt.Sprint(testenv.StartProgram(t, nobodyRuns(t, binary, "steady")).Process.Pid)), "sudo", "-hook inline")
	checkRefusal(t, unprivileged("--", build(t, "lives.c", "-static", "-w"), "steady"), "statically linked", "sudo")
	if result := unprivileged("check"); result.status != 1 || !strings.Contains(result.stdout, "CAP_BPF") || !strings.Contains(result.stdout, "-- COMMAND works") {
		t.Errorf("check gave %+v", result)
	}
}
