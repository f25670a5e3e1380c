package inline

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/internal/stack/recipe"
	"github.com/allocprof/allocprof/internal/testenv"
)

// hazardBlockSize is that of the blocks of testdata/hazards.c, which are all samples with hazardSettings.
const hazardBlockSize = 700000

var hazardSettings = Settings{Interval: 600000, MaxRate: 1000}

// runHazard runs testdata/hazards.c to its end, and requires that every block was seen.
func runHazard(t *testing.T, start starter, program, hazard string) subject {
	s := start(t, exec.Command(program, hazard))
	r := profile(t, s.process, hazardSettings)
	if childPID, err := strconv.Atoi(strings.TrimSpace(s.Advance("done"))); err == nil {
		r = r.of(childPID)
	}
	r.requireExact(hazardBlockSize, 10, 4)
	return s
}

func TestProgramSurvivesItsOwnRestrictions(t *testing.T) {
	program := testenv.Build(t, "testdata/hazards.c", "-fno-stack-clash-protection")
	for _, hazard := range strings.Fields("raw-filter raw-filter-in-child raw-filter-in-fiber tsc tsc-early address-limit guard-mprotect guard-in-thread guard-early guard-large guard-large-early") {
		t.Run(hazard, func(t *testing.T) {
			eachWayIn(t, func(t *testing.T, start starter) { runHazard(t, start, program, hazard) })
		})
	}
	for _, hazard := range []string{"guard-mmap", "guard-munmap"} {
		t.Run(hazard, func(t *testing.T) { runHazard(t, startPreloaded, program, hazard) })
	}
}

func TestHookUsesLittleLockedMemory(t *testing.T) {
	const maxExtraBytes = 256 << 10
	program := testenv.Build(t, "testdata/hazards.c")
	for _, hazard := range []string{"lock", "lock-future"} {
		t.Run(hazard, func(t *testing.T) {
			alone := start(t, exec.Command(program, hazard))
			alone.Advance("done")
			eachWayIn(t, func(t *testing.T, start starter) {
				s := runHazard(t, start, program, hazard)
				if locked, expected := usage(t, s, "VmLck"), usage(t, alone, "VmLck"); locked > expected+maxExtraBytes {
					t.Errorf("%d bytes are locked, and %d without the hook", locked, expected)
				}
			})
		})
	}
}

func TestStackIsUnmappedAfterLongjmp(t *testing.T) {
	s := startWithPool(t, exec.Command(buildWith(t, "testdata/unmapped.c", "testdata/pool.c")))
	profile(t, s.process, exact).requireExpected(s.Advance("done"))
}

func TestFilterIsEvaluatedAcrossAnExec(t *testing.T) {
	launcher, program := testenv.Build(t, "testdata/launcher.c"), testenv.Build(t, "testdata/rounds.c")
	for filter, expectsRing := range map[string]bool{"container-filter": true, "allow-list": false} {
		cmd, pr := exec.Command(launcher, "network", filter, "--", program, "pairs:700000:20"), newProfiler(t, hazardSettings)
		cmd.Env = must(Preload(cmd.Path, os.Environ(), pr.settings))(t)
		s := start(t, cmd)
		if hasRing(t, s.process) != expectsRing {
			t.Errorf("under %s, expected a ring: %v", filter, expectsRing)
		}
		r := pr.attach(s.process)
		s.Advance("done")
		r.requireExact(700000, 20, 0)
	}
}

func TestFirstSampleWithoutARingWaitsForTheAttach(t *testing.T) {
	launcher, program := testenv.Build(t, "testdata/launcher.c"), testenv.Build(t, "testdata/rounds.c")
	for timeout, expectedCount := range map[time.Duration]int{time.Hour: 20, time.Millisecond: 0} {
		cmd, pr := exec.Command(launcher, "allow-list", "--", program, "pairs:700000:20"), newProfiler(t, hazardSettings)
		settings := pr.settings
		settings.AttachTimeout = timeout
		cmd.Env = must(Preload(cmd.Path, os.Environ(), settings))(t)
		s := start(t, cmd)
		s.Resume()
		if expectedCount == 0 {
			s.Await("done")
		} else {
			awaitState(t, s.process, "R")
		}
		r := pr.attach(s.process)
		if expectedCount > 0 {
			s.Await("done")
		}
		r.requireExact(700000, expectedCount, 0)
	}
}

func TestProgramDoesNotWaitForAKilledProfiler(t *testing.T) {
	settings := newProfiler(t, hazardSettings).settings
	settings.AttachTimeout = time.Hour
	// SIGKILL leaves the directory, and a socket file without a listener.
	settings.Server = &ring.Server{Socket: rand.Uint64(), Token: 1}
	settings.Address.SocketFile = 2
	directory := fmt.Sprintf("/dev/shm/allocprof.%016x", settings.Server.Socket)
	check(t, os.Mkdir(directory, 0o700))
	t.Cleanup(func() { os.RemoveAll(directory) })
	check(t, syscall.Mknod(fmt.Sprintf("%s/%016x", directory, settings.Address.SocketFile), syscall.S_IFSOCK|0o600, 0))

	launcher, program := testenv.Build(t, "testdata/launcher.c"), testenv.Build(t, "testdata/rounds.c")
	// A program that may connect is refused at once. One under the filter needs the heartbeat to expire.
	for filter, heartbeatAge := range map[string]time.Duration{"container-filter": 0, "allow-list": 3 * time.Second} {
		heartbeat := byteOrder.AppendUint64(nil, cputime.Monotonic()-uint64(heartbeatAge))
		check(t, os.WriteFile(directory+"/heartbeat", heartbeat, 0o644))
		cmd := exec.Command(launcher, filter, "--", program, "pairs:700000:1")
		cmd.Env = must(Preload(cmd.Path, os.Environ(), settings))(t)
		start(t, cmd).Advance("done")
	}
}

func TestForkedChildStopsWaitingAtTheDeadline(t *testing.T) {
	// Nobody attaches to the children, so a wait of 0.5 s in each would take 200 s.
	program := testenv.Build(t, "testdata/rounds.c")
	rounds := slices.Repeat([]string{"storm:700000:1"}, 400)
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/launcher.c"), slices.Concat([]string{"allow-list", "--", program}, rounds)...))
	profile(t, s.process, hazardSettings).renewWaitDeadline()
	deadline := time.Now().Add(time.Minute)
	for index := range rounds {
		s.Advance("done")
		if time.Now().After(deadline) {
			t.Fatalf("the child at index %d still waits for its attach", index)
		}
	}
}

func TestRecipeReadsMemoryThatAnotherThreadUnmaps(t *testing.T) {
	const remappedAddress = 0x10000000
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/hazards.c"), "remap"))
	r := profile(t, s.process, Settings{Interval: hazardSettings.Interval})
	steps := recipe.Recipe{recipe.Set(0, remappedAddress), recipe.Set(1, 8<<10), recipe.Copy(0, 1, 8<<10)}
	check(t, r.image.setRecipe(must(recipe.Assemble(steps))(t)))
	s.Advance("done")
	r.requireExact(hazardBlockSize+2, 5000, 0)
}

func TestThreadsHaveTheirNames(t *testing.T) {
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/hazards.c"), "names"))
	r := profile(t, s.process, hazardSettings)
	r.stop()
	s.Advance("allocated")
	r.requireExact(hazardBlockSize, 20, 8)
	if r.threads["direct"] < 10 || r.threads["parent"] < 10 {
		t.Errorf("the samples are of the threads %v, expected 10 each of direct and parent", r.threads)
	}
}

// In a user namespace, allocprof and every other unmapped user have the same ID.
func TestUnmappedUserIsNotTrustedBehindTheAbstractSocket(t *testing.T) {
	program := testenv.Build(t, "testdata/rounds.c")
	for _, hasSocketFile := range []bool{true, false} {
		cmd, pr := exec.Command(program, "pairs:700000:1"), newProfiler(t, hazardSettings)
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER} // nobody is mapped, not even the process
		settings := pr.settings
		if !hasSocketFile {
			settings.Address.SocketFile = 0
		}
		cmd.Env = must(Preload(cmd.Path, os.Environ(), settings))(t)
		if hasRing(t, start(t, cmd).process) != hasSocketFile {
			t.Errorf("with a socket file: %v, expected a ring only with one", hasSocketFile)
		}
	}
}

func TestFiltersOfARunningProcessAreEvaluated(t *testing.T) {
	launcher, program := testenv.Build(t, "testdata/launcher.c"), testenv.Build(t, "testdata/rounds.c")
	for filter, expected := range map[string]uint64{"container-filter": allPermissions, "allow-list": 0} {
		s := start(t, exec.Command(launcher, "no-setns", filter, "--", program))
		if got := must(evaluateFilters(s.process))(t); got.permissions != expected || got.filterCount < 2 {
			t.Errorf("under %s: got %+v, expected 2 filters and the permissions %#x", filter, got, expected)
		}
	}
}
