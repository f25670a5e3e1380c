package codemap

import (
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func buildPlugin(t *testing.T, function string, flags ...string) string {
	path := filepath.Join(t.TempDir(), "plugin.so")
	testenv.Run(t, "gcc", append(flags, "-O2", "-g", "-shared", "-fPIC", "-Wl,-z,separate-code", "-DNAME="+function, "-o", path, "testdata/plugin.c")...)
	return path
}

// host is a running testdata/host.c that has loaded a plugin.
type host struct {
	*testenv.Program
	process *proc.Process
	// pc is in the plugin's function.
	pc uint64
}

func startHost(t *testing.T, plugin string, steps ...string) *host {
	program := filepath.Join(t.TempDir(), "host")
	testenv.Run(t, "gcc", "-o", program, "testdata/host.c")
	h := &host{Program: testenv.StartProgram(t, exec.Command(program, append([]string{plugin}, steps...)...))}
	var err error
	h.pc, err = strconv.ParseUint(strings.TrimSpace(h.Advance("loaded")), 0, 64)
	must(t, err)
	h.process, err = proc.Open(h.Process.Pid)
	must(t, err)
	t.Cleanup(func() { h.process.Close() })
	return h
}

func (h *host) space(t *testing.T, files *Files) *Space {
	space, err := files.NewSpace(h.process)
	must(t, err)
	return space
}

func (h *host) frame(space *Space) aggregate.Frame {
	return space.Frames(nil, []uint64{h.pc}, true)[0]
}

// nameOf returns the function at a frame, or "".
func nameOf(files *Files, frame aggregate.Frame) string {
	for _, line := range files.symbols.Resolve(frame.File.Key, frame.Offset) {
		return line.Function
	}
	return ""
}
