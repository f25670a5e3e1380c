package e2e

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/testenv"
)

// The flags make a JVM compile the programs' methods at a known time. allocprof needs none.
var (
	interpreted = []string{"-Xint"}
	byC1        = []string{"-Xbatch", "-XX:TieredStopAtLevel=1", "-XX:Tier3InvocationThreshold=100", "-XX:Tier3BackEdgeThreshold=1000"}
	byC2        = []string{"-Xbatch", "-XX:-TieredCompilation", "-XX:CompileThreshold=200", "-XX:CompileCommand=quiet",
		"-XX:CompileCommand=compileonly,demo.*::*", "-XX:CompileCommand=compileonly,java.nio.*::*", "-XX:CompileCommand=compileonly,*Unsafe::*"}
)

var compileJavaOnce = sync.OnceValues(func() (string, error) {
	classes := filepath.Join(scratch, "classes")
	sources, _ := filepath.Glob("testdata/java/*.java")
	flags := []string{"-J-XX:TieredStopAtLevel=1", "-encoding", "UTF-8", "--release", "11", "-d", classes}
	if out, err := exec.Command("javac", append(flags, sources...)...).CombinedOutput(); err != nil {
		return "", fmt.Errorf("javac: %w\n%s", err, out)
	}
	return classes, nil
})

// jdkOf returns the folder of the JDK that has a tool.
func jdkOf(t *testing.T, tool string) string {
	file, err := filepath.EvalSymlinks(testenv.Tool(t, tool))
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Dir(filepath.Dir(file))
}

// eachJVM tests the JDKs whose folders are in ALLOCPROF_JDKS, as `make trials` does, or else the one on the PATH.
func eachJVM(t *testing.T, test func(t *testing.T, java func(flags []string, args ...string) []string)) {
	t.Parallel()
	testenv.Root(t)
	jdks := filepath.SplitList(os.Getenv("ALLOCPROF_JDKS"))
	if own := jdkOf(t, "javac"); len(jdks) == 0 {
		jdks = []string{own}
	}
	classes, err := compileJavaOnce()
	if err != nil {
		t.Fatal(err)
	}
	libraries := filepath.Dir(testenv.Copy(t, testenv.Library(t, "libc.so.6"), t.TempDir()))
	for _, jdk := range jdks {
		version := strings.Fields(testenv.Run(t, filepath.Join(jdk, "bin/java"), "--version"))[1]
		t.Run(version, func(t *testing.T) {
			test(t, func(flags []string, args ...string) []string {
				return slices.Concat([]string{"env", "LD_LIBRARY_PATH=" + libraries, filepath.Join(jdk, "bin/java"), "-cp", classes}, flags, args)
			})
		})
	}
}

func startJava(t *testing.T, command []string) *testenv.Program {
	return start(t, command[0], command[1:]...)
}

// javaStack has Java's frames as FUNCTION@FILE:LINE, and others as their function.
type javaStack struct {
	frames    []string
	allocated int64
}

func javaStacks(t *testing.T, s *session) (stacks []javaStack) {
	parsed, err := profile.ParseData(get(t, s.address, "/debug/pprof/heap"))
	if err != nil {
		t.Fatal(err)
	}
	const allocSpace = 1
	for _, sample := range parsed.Sample {
		var stack []string
		for _, location := range sample.Location {
			for _, line := range location.Line {
				frame := line.Function.Name
				if location.Mapping != nil && location.Mapping.File == "[java]" {
					frame += fmt.Sprintf("@%s:%d", path.Base(cmp.Or(line.Function.Filename, "null")), line.Line)
				}
				stack = append(stack, frame)
			}
		}
		stacks = append(stacks, javaStack{stack, sample.Value[allocSpace]})
	}
	return stacks
}

func TestJavaFramesAgreeWithGetStackTrace(t *testing.T) {
	include := filepath.Join(jdkOf(t, "javac"), "include")
	library := build(t, "java/frames.c", "-shared", "-fPIC", "-I"+include, "-I"+include+"/linux")
	eachJVM(t, func(t *testing.T, java func([]string, ...string) []string) {
		for _, c := range []struct {
			name, hook string
			flags      []string
		}{{"interpreted", "uprobe", interpreted}, {"C1", "uprobe", byC1}, {"C2", "inline", byC2}} {
			t.Run(c.name, func(t *testing.T) {
				program := startJava(t, java(c.flags, "demo.Frames", library))
				s := attach(t, program.Process.Pid, exact(mib, "-hook", c.hook)...)
				printed := program.Advance("done")
				stacks, traces := javaStacks(t, s), 0
				for line := range strings.Lines(printed) {
					if words := strings.Fields(line); len(words) > 2 && words[0] == "trace" {
						size, _ := strconv.ParseInt(words[1], 10, 64)
						// A small block of the same stack may have been sampled too.
						if !slices.ContainsFunc(stacks, func(s javaStack) bool { return s.allocated >= size && s.agrees(words[2:]) }) {
							ofSize := slices.DeleteFunc(slices.Clone(stacks), func(s javaStack) bool { return s.allocated != size })
							t.Errorf("no stack agrees with %sThose of that size are %v", line, ofSize)
						}
						traces++
					}
				}
				if traces != 11 {
					t.Errorf("the program printed %d traces:\n%s", traces, printed)
				}
				s.stop()
			})
		}
	})
}

// agrees compares a whole stack with Java's trace, which lacks the methods that the allocating line called.
func (s javaStack) agrees(trace []string) bool {
	got := slices.DeleteFunc(slices.Clone(s.frames), func(frame string) bool { return !strings.Contains(frame, "@") })
	called := strings.Join(got[:max(len(got)-len(trace), 0)], " ")
	direct := strings.HasPrefix(called, "jdk.internal.misc.Unsafe.allocateMemory0@Unsafe.java:0 ") && strings.Contains(called, " java.nio.ByteBuffer.allocateDirect@")
	byJNI := called == "demo.Frames.mallocInC@Frames.java:0" && s.frames[0] == "Java_demo_Frames_mallocInC"
	if at := slices.Index(s.frames, "demo.Frames.callBack@Frames.java:0"); at > 0 && s.frames[at-1] != "Java_demo_Frames_callBack" {
		return false
	}
	return (direct || byJNI) && slices.Equal(got[len(got)-len(trace):], trace) && !slices.Contains(s.frames, "[truncated]")
}

func TestUnloadedJavaClassLendsNoName(t *testing.T) {
	eachJVM(t, func(t *testing.T, java func([]string, ...string) []string) {
		for name, flags := range map[string][]string{"interpreted": interpreted, "compiled": byC1, "no counters": {"-Xint", "-XX:-UsePerfData"}} {
			t.Run(name, func(t *testing.T) {
				program := startJava(t, java(flags, "demo.Unload"))
				s := attach(t, program.Process.Pid, exact(mib, "-hook", "uprobe")...)
				named := func(n int) {
					program.Advance("loaded")
					// allocprof's next poll, which sees the unloading, comes before its answer.
					time.Sleep(200 * time.Millisecond)
					s.heap()
					program.Advance("allocated")
					if got := s.heap().under(fmt.Sprintf("demo.Plugin_%d.accept", n)).total("alloc_space"); got < int64(n)*mib {
						t.Errorf("Plugin_%d has %d bytes", n, got)
					}
				}
				named(1)
				named(2)
				// By the time that these samples are read, the memory of their classes is another's.
				s.freeze()
				for range 3 {
					program.Advance("loaded")
					program.Advance("allocated")
				}
				s.Process.Signal(syscall.SIGCONT)
				named(6)
				for _, sample := range s.stop() {
					for _, function := range sample.stack {
						var n int64
						bytes := sample.values["alloc_space"]
						if fmt.Sscanf(function, "demo.Plugin_%d.accept", &n); n > 0 && sample.values["alloc_objects"] < 10 && bytes > 0 && bytes != n*mib {
							t.Errorf("%d bytes are under %s", bytes, function)
						}
					}
				}
			})
		}
	})
}

func TestJavaFramesOutliveTheirJVM(t *testing.T) {
	eachJVM(t, func(t *testing.T, java func([]string, ...string) []string) {
		program := startJava(t, java(byC2, "demo.Repeat"))
		s := attach(t, program.Process.Pid, exact(mib, "-hook", "uprobe")...)
		program.Advance("allocated")
		s.heap()
		s.freeze()
		program.Advance("allocated")
		program.Wait()
		s.Process.Signal(syscall.SIGCONT)
		if got := s.wait().under("demo.Repeat.take").under("demo.Repeat.main").total("alloc_space"); got < 2*mib {
			t.Errorf("take has %d bytes, want 2 MiB", got)
		}
	})
}

func TestJavaCodeOwnsThePagesThatItTouches(t *testing.T) {
	eachJVM(t, func(t *testing.T, java func([]string, ...string) []string) {
		// With room for everything no collector runs, and touches pages of its own.
		program := startJava(t, java([]string{"-XX:+UseSerialGC", "-Xmn256m", "-XX:-UseTransparentHugePages"}, "demo.Touch"))
		s := attach(t, program.Process.Pid, "-hook", "none")
		program.Advance("done")
		got := parseProfile(t, get(t, s.address, "/debug/pprof/resident")).under("demo.Touch.main")
		// 69 MiB are 137 samples on average, of which half is 5.8 standard deviations.
		if bytes := got.total("resident_space"); bytes < 69*mib/2 {
			t.Errorf("main has %d bytes of 69 MiB", bytes)
		}
		if cut := got.under("[truncated]"); len(cut) > 0 {
			t.Errorf("truncated: %v", cut[0].stack)
		}
		s.stop()
	})
}
