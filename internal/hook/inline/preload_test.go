package inline

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestPreloadedProgramSamplesFromItsStart(t *testing.T) {
	for name, build := range map[string]func(testing.TB, string, ...string) string{"glibc": testenv.Build, "musl": testenv.BuildMusl} {
		t.Run(name, func(t *testing.T) {
			cmd, pr := exec.Command(build(t, "testdata/rounds.c"), "pairs:700000:20"), newProfiler(t, Settings{Interval: 600000})
			cmd.Env = must(Preload(cmd.Path, os.Environ(), pr.settings))(t)
			pr.stop()
			s := start(t, cmd)
			s.Advance("done")
			pr.of(s.process.PID).requireExact(700000, 20, 0)
		})
	}
}

func TestProgramThatOutlivesItsProfilerStaysIdle(t *testing.T) {
	cmd := exec.Command(testenv.Build(t, "testdata/rounds.c"), "pairs:77:20")
	pr := newProfiler(t, exact)
	cmd.Env = must(Preload(cmd.Path, os.Environ(), pr.settings))(t)
	pr.die()
	s := start(t, cmd)
	s.Advance("done")
	if hasRing(t, s.process) || profile(t, s.process, exact).Drops() != (Drops{}) {
		t.Error("it has a ring, or has tried to sample")
	}
}

func TestConstructorThatRunsBeforeTheHooks(t *testing.T) {
	early := testenv.Build(t, "testdata/early.c", "-shared", "-fPIC", "-Wl,-z,initfirst")
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/rounds.c", "-Wl,--no-as-needed", early), "pairs:77:5"))
	r := profile(t, s.process, exact)
	s.Advance("done")
	r.requireExact(77, 5, 0)
}

func TestSanitizedDescendantRunsWithoutTheLibrary(t *testing.T) {
	for _, sanitizer := range []string{"address", "thread", "leak"} {
		program := testenv.Build(t, "testdata/rounds.c", "-fsanitize="+sanitizer)
		_, err := Preload(program, nil, exact)
		requireError(t, err, "sanitizer")
		s := startPreloaded(t, exec.Command("sh", "-c", `exec "$0" pairs:77:5`, program))
		if s.Advance("done"); slices.ContainsFunc(must(s.process.Maps())(t), isLibrary) || s.process.Comm() != "rounds" {
			t.Errorf("%s: %q has the library, or has lost its name", sanitizer, s.process.Comm())
		}
	}
}

func TestPreloadEnvironment(t *testing.T) {
	env := must(Preload("/bin/sh", []string{"A=b", "LD_PRELOAD=/x/first.so /old/liballocprof.so:second.so", "ALLOCPROF_INLINE=9:9"}, exact))(t)
	path := must(store())(t)
	if len(env) != 3 || !slices.Equal(env[:2], []string{"A=b", "LD_PRELOAD=" + path + ":/x/first.so:second.so"}) || !strings.HasPrefix(env[2], "ALLOCPROF_INLINE=1:") {
		t.Errorf("got the environment %q", env)
	}
	check(t, os.WriteFile(path, []byte("damaged"), 0))
	if stored := must(os.ReadFile(must(store())(t)))(t); !bytes.Equal(stored, Library()) || must(os.Stat(path))(t).Mode() != 0o644 {
		t.Error("a damaged library was not replaced by a readable one")
	}
}

func TestPreloadRefuses(t *testing.T) {
	const source = "testdata/rounds.c"
	write := func(contents []byte) string {
		path := filepath.Join(t.TempDir(), "program")
		check(t, os.WriteFile(path, contents, 0o755))
		return path
	}
	static, setuid := testenv.Build(t, source, "-static"), testenv.Build(t, source)
	check(t, os.Chmod(setuid, os.ModeSetuid|0o755))
	narrow := append([]byte("\x7fELF\x01\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\x03\x00\x01"), make([]byte, 64)...)
	for program, reason := range map[string]string{
		static:                                  "statically linked",
		write([]byte("#! " + static + " -x\n")): "statically linked",
		setuid:                                  "setuid",
		write(narrow):                           "32-bit",
		testenv.Build(t, source, testenv.Library(t, "libjemalloc_pic.a"), "-lm"): "(jemalloc) linked in",
	} {
		_, err := Preload(program, nil, exact)
		requireError(t, err, reason)
	}
}

func TestAnotherVersionIsRecognisedAndRefused(t *testing.T) {
	changed := slices.Clone(Library())
	offset, _ := ownFile().Offset(ownLayout().symbols["abi"].start)
	changed[offset]++
	other := must(objfile.Parse(bytes.NewReader(changed), int64(len(changed)), "other.so"))(t)
	shell := must(objfile.Open("/bin/sh"))(t)
	defer shell.Close()
	if !hook.IsLibrary(other) || hook.IsLibrary(shell) {
		t.Errorf("Is gives %v for another version and %v for a shell", hook.IsLibrary(other), hook.IsLibrary(shell))
	}
	_, err := openImage(memory{}, other, proc.Mapping{})
	requireError(t, err, "restart the service")
}
