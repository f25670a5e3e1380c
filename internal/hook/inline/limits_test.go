package inline

import (
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

func usage(t *testing.T, s subject, field string) uint64 {
	return must(strconv.ParseUint(strings.TrimSuffix(must(s.process.Status())(t)[field], " kB"), 10, 64))(t) << 10
}

func setLimit(t *testing.T, s subject, resource int, bytes uint64) {
	check(t, unix.Prlimit(s.process.PID, resource, &unix.Rlimit{Cur: bytes, Max: bytes}, nil))
}

func TestLibraryTakesLittleAddressSpace(t *testing.T) {
	program := testenv.Build(t, "testdata/rounds.c")
	without := usage(t, start(t, exec.Command(program)), "VmSize")
	eachWayIn(t, func(t *testing.T, start starter) {
		if taken := usage(t, start(t, exec.Command(program)), "VmSize") - without; taken > 3<<19 {
			t.Errorf("the library takes %d bytes, want at most 1.5 MiB", taken)
		}
	})
}

func TestInjectionLeavesALimitedProcessItsMemory(t *testing.T) {
	program := testenv.Build(t, "testdata/rounds.c")
	for i, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		s, limit := start(t, exec.Command(program)), memoryLimits[i]
		setLimit(t, s, resource, usage(t, s, limit.usage)+20<<20)
		requireError(t, Inject(s.process, nil), limit.name+" leaves it 20480 KiB")
		if slices.ContainsFunc(must(s.process.Maps())(t), isLibrary) {
			t.Error("the refusal left the library")
		}
		s = start(t, exec.Command(program))
		setLimit(t, s, resource, 1<<30)
		check(t, Inject(s.process, nil))
	}
}

func TestTableStopsGrowingUnderALimitThatComesLater(t *testing.T) {
	const blocks = 100000
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "hold:24:"+strconv.Itoa(blocks)))
	c := pretendProbes(t, s, exact)
	setLimit(t, s, unix.RLIMIT_DATA, 1<<30)
	s.Advance("held")
	mapped, held := must(c.image.array("mapped_levels"))(t), blocksHeld(t, c)
	if drops := c.Drops(); slices.Max(mapped) != 0 || held+drops.TableFull != blocks+1 {
		t.Errorf("the table has grown to %x and holds %d of %d blocks, with %+v", mapped, held, blocks, drops)
	}
}
