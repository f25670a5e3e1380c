package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/testenv"
)

// pythonStack is a stack as frames.py prints it.
type pythonStack struct {
	Case, Kind string
	Frames     []string
	// Cut says that the stack is truncated, somewhere beyond Frames.
	Cut bool
	// Natives has the number of Python frames below each native one.
	Natives map[string]int
}

func pythonStackOf(sample *profile.Sample) pythonStack {
	stack := pythonStack{Natives: map[string]int{}}
	for _, location := range sample.Location {
		for _, line := range location.Line {
			if location.Mapping.File == "[python]" {
				stack.Frames = append(stack.Frames, fmt.Sprintf("%s %s:%d", line.Function.Name, line.Function.Filename, line.Line))
			} else {
				stack.Natives[line.Function.Name] = len(stack.Frames)
			}
		}
	}
	return stack
}

// checkPythonFrames requires each stack that frames.py printed to have its bytes in the profile.
func checkPythonFrames(t *testing.T, printed, file string, outermost ...string) {
	t.Helper()
	const size, cases = 8 * mib, 34
	data, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	parsed, err := profile.ParseData(data)
	if err != nil {
		t.Fatal(err)
	}
	checked := 0
	for line := range strings.Lines(printed) {
		var want pythonStack
		if json.Unmarshal([]byte(line), &want) != nil {
			continue
		}
		if checked++; want.Kind == "" {
			continue
		}
		if !strings.Contains(want.Case, "thread") && !want.Cut {
			for _, function := range outermost {
				want.Natives[function] = len(want.Frames)
			}
		}
		kind := slices.IndexFunc(parsed.SampleType, func(kind *profile.ValueType) bool { return kind.Type == want.Kind })
		var bytes int64
		var near []string
		for _, sample := range parsed.Sample {
			got := pythonStackOf(sample)
			if _, reachesRoot := got.Natives["__libc_start_main"]; want.Cut && !reachesRoot && got.Natives["[truncated]"] > len(want.Frames) {
				got.Frames, got.Natives = got.Frames[:len(want.Frames)], nil
			}
			if !slices.Equal(got.Frames, want.Frames) {
				if sample.Value[kind] >= size && len(got.Frames) > 0 && slices.Contains(got.Frames, want.Frames[max(len(want.Frames)-2, 0)]) {
					near = append(near, fmt.Sprint(got.Frames))
				}
				continue
			}
			if bytes += sample.Value[kind]; sample.Value[kind] < size {
				continue
			}
			for function, below := range want.Natives {
				if at, found := got.Natives[function]; !found || at != below {
					t.Errorf("%s: %s should be above %d Python frames: %v", want.Case, function, below, got.Natives)
				}
			}
			for function := range got.Natives {
				if strings.HasPrefix(function, "_PyEval") || function == "[truncated]" {
					t.Errorf("%s: the stack has %s", want.Case, function)
				}
			}
		}
		if bytes < size {
			t.Errorf("%s: %d bytes, want %d at\n%v\nnear it are\n%s", want.Case, bytes, size, want.Frames, strings.Join(near, "\n"))
		}
	}
	if checked != cases {
		t.Errorf("the program printed %d stacks, want %d", checked, cases)
	}
}

// pythonScript returns the arguments that run frames.py, from a folder that anybody can use.
func pythonScript(t *testing.T) []string {
	folder := openFolder(t)
	library := filepath.Join(folder, "native.so")
	testenv.Run(t, "gcc", "-O2", "-shared", "-fPIC", "-o", library, "testdata/python/native.c")
	return []string{"-I", testenv.Copy(t, "testdata/python/frames.py", folder), library}
}

// launchPython returns what frames.py printed, and the profile's file.
func launchPython(t *testing.T, user uint32, command ...string) (printed, file string) {
	cmd := exec.Command(allocprof(t), slices.Concat([]string{"-o", "heap.pb.gz", "--"}, command, pythonScript(t))...)
	cmd.Dir, cmd.SysProcAttr = openFolder(t), &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
	result := finish(t, cmd)
	if result.status != 0 {
		t.Fatalf("allocprof exited %d\n%s", result.status, result.stderr)
	}
	return result.stdout, filepath.Join(cmd.Dir, "heap.pb.gz")
}

// ALLOCPROF_PYTHONS lists other interpreters to try, separated by colons.
func TestPythonFramesMatchTraceback(t *testing.T) {
	t.Parallel()
	for _, python := range append([]string{testenv.Tool(t, "/usr/bin/python3")}, filepath.SplitList(os.Getenv("ALLOCPROF_PYTHONS"))...) {
		version := strings.TrimSpace(testenv.Run(t, python, "-V"))
		for _, hook := range []string{"uprobe", "inline"} {
			t.Run(version+"/running, "+hook, func(t *testing.T) {
				program := start(t, python, pythonScript(t)...)
				s := attach(t, program.Process.Pid, "-hook", hook)
				printed := program.Advance("done")
				s.stop()
				checkPythonFrames(t, printed, filepath.Join(s.folder, "heap.pb.gz"))
			})
		}
		t.Run(version+"/by a shell, with no privilege", func(t *testing.T) {
			printed, file := launchPython(t, nobody, "sh", "-c", `"$@"; true`, "sh", python)
			checkPythonFrames(t, strings.Replace(printed, "resident_space", "", 1), file) // it has no pages
		})
	}
}

func TestEmbeddedPython(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{
		"shared": {"-lpython3.11"},
		"static": {"-no-pie", "-rdynamic", "-fno-lto", "-l:libpython3.11.a", "-lm", "-lz", "-lexpat"},
	} {
		t.Run(name, func(t *testing.T) {
			host := filepath.Join(t.TempDir(), "host")
			testenv.Run(t, "gcc", append([]string{"-O2", "-I/usr/include/python3.11", "-o", host, "testdata/python/host.c"}, flags...)...)
			printed, file := launchPython(t, 0, host)
			checkPythonFrames(t, printed, file, "run_script")
		})
	}
}
