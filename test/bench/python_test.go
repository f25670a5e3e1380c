package bench

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/testenv"
)

func plantedNumpy(t *testing.T) *session {
	return profileCommand(t, testenv.Tool(t, "/usr/bin/python3"), testdata(t, "arrays.py"), "killed")
}

// readMemray prints the bytes that each line of a script has had from malloc and its kin, callees included.
const readMemray = `
import collections, json, memray, sys
lines, kinds = collections.Counter(), memray.AllocatorType
for record in memray.FileReader(sys.argv[1]).get_allocation_records():
    if record.allocator not in (kinds.FREE, kinds.MMAP, kinds.MUNMAP):
        lines[next((line for _, file, line in record.stack_trace() if file == sys.argv[2]), 0)] += record.size
print(json.dumps(lines))`

// MEMRAY_PYTHON names a Python that has numpy and memray, since Debian 12 has no memray.
func memrayPython(t *testing.T) string {
	python := cmp.Or(os.Getenv("MEMRAY_PYTHON"), "python3")
	if exec.Command(python, "-c", "import memray, numpy").Run() != nil {
		testenv.Missing(t, "a Python with numpy and memray, in MEMRAY_PYTHON")
	}
	return python
}

func TestTrialsAgainstMemray(t *testing.T) {
	python, script := memrayPython(t), testdata(t, "arrays.py")
	recording, theirs, ours := filepath.Join(t.TempDir(), "memray.bin"), map[int64]float64{}, map[int64]float64{}
	testenv.Run(t, python, "-m", "memray", "run", "-q", "-o", recording, script)
	check(t, json.Unmarshal([]byte(testenv.Run(t, python, "-c", readMemray, recording, script)), &theirs))

	s := newSession(t, "-max-rate", "0", "--", python, script)
	s.start(func() { testenv.Start(t, s.Cmd) })
	const allocSpace, interval = 1, 512 << 10
	for _, sample := range s.wait().Sample {
		for _, location := range sample.Location {
			if line := location.Line[0]; line.Function.Filename == script {
				ours[line.Line] += float64(sample.Value[allocSpace])
				break
			}
		}
	}
	heading("Bytes allocated under each line of a numpy job:", "Line", "memray", "allocprof", "Difference", "Bound")
	const importLine = 5 // memray has imported much of that already
	for _, line := range slices.Sorted(maps.Keys(theirs)) {
		// A sample weighs at most about an interval more than its block. This is four standard deviations.
		want, got := theirs[line], ours[line]
		bound := 4*math.Sqrt(want*interval) + 4*interval
		if line <= importLine {
			continue
		} else if math.Abs(got-want) > bound {
			t.Errorf("line %d: %.0f bytes, and memray has %.0f", line, got, want)
		}
		if want > 8*interval {
			row(fmt.Sprint(line), human.Bytes(want), human.Bytes(got), fmt.Sprintf("%+.1f%%", 100*(got/want-1)), fmt.Sprintf("%.1f%%", 100*bound/want))
		}
	}
}
