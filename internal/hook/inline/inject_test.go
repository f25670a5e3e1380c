package inline

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
	"github.com/allocprof/allocprof/internal/testenv"
)

const injectorVariable = "ALLOCPROF_TEST_INJECTOR"

func awaitState(t *testing.T, p *proc.Process, state string) {
	testenv.Eventually(t, "state "+state, func() bool { return strings.HasPrefix(must(p.Status())(t)["State"], state) })
}

func openFiles(t *testing.T, p *proc.Process) int {
	return len(must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID)))(t))
}

func TestBlockedCallsResume(t *testing.T) {
	program := testenv.Build(t, "testdata/blocked.c")
	for _, call := range []string{"read", "poll", "ppoll", "epoll_wait", "sigtimedwait", "nanosleep"} {
		t.Run(call, func(t *testing.T) {
			t.Parallel()
			s := start(t, exec.Command(program, call))
			awaitState(t, s.process, "S")
			files := openFiles(t, s.process)
			check(t, Inject(s.process, nil))
			if now := openFiles(t, s.process); now != files {
				t.Errorf("the process has %d files open, and had %d", now, files)
			}
			s.Advance("done")
		})
	}
}

func TestSuspendedProcessStaysSuspended(t *testing.T) {
	s := start(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "pairs:77:5"))
	check(t, s.Process.Signal(unix.SIGSTOP))
	awaitState(t, s.process, "T")
	check(t, Inject(s.process, nil))
	awaitState(t, s.process, "T")
	r := profile(t, s.process, exact)
	check(t, s.Process.Signal(unix.SIGCONT))
	s.Advance("done")
	r.requireExact(77, 5, 0)
}

func TestSignalHandlerReturnsIntoDivertedEntry(t *testing.T) {
	s := start(t, exec.Command(testenv.Build(t, "testdata/interrupted.c")))
	check(t, Inject(s.process, must(allocator.ParseFunctions("malloc=pool_get"))(t)))
	profile(t, s.process, exact).requireExpected(s.Advance("done"))
}

func TestSeccompNeverKills(t *testing.T) {
	program := testenv.Build(t, "testdata/sandboxed.c")
	for name, number := range map[string]int{"memfd_create": unix.SYS_MEMFD_CREATE, "mmap": unix.SYS_MMAP,
		"madvise": unix.SYS_MADVISE, "close": unix.SYS_CLOSE} {
		s := start(t, exec.Command(program, strconv.Itoa(number)))
		files, mappings := openFiles(t, s.process), must(s.process.Maps())(t)
		requireError(t, Inject(s.process, nil), "seccomp filter forbids "+name)
		if openFiles(t, s.process) != files || len(must(s.process.Maps())(t)) != len(mappings) {
			t.Errorf("the refusal of %s left a file or a mapping", name)
		}
		s.Advance("done")
	}
	s := startInjected(t, exec.Command(program, strconv.Itoa(unix.SYS_SOCKET)))
	r := profile(t, s.process, exact)
	s.Advance("done")
	r.requireExact(5001, 1, 0)
}

func TestSleepSurvivesAFilterWithoutRestartSyscall(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("only on x86-64 can a tracer choose how a sleep resumes")
	}
	s := start(t, exec.Command(testenv.Build(t, "testdata/sandboxed.c"), strconv.Itoa(unix.SYS_RESTART_SYSCALL), "poll"))
	awaitState(t, s.process, "S")
	check(t, Inject(s.process, nil))
	s.Advance("done")
}

func TestProcessTrapsIfItsFilterForbidsARing(t *testing.T) {
	program := testenv.Build(t, "testdata/sandboxed.c")
	for forbidden, streams := range map[int]bool{unix.SYS_MOUNT: true, unix.SYS_SOCKET: false, unix.SYS_PROCESS_VM_WRITEV: true, unix.SYS_GETPPID: false} {
		s := startInjected(t, exec.Command(program, strconv.Itoa(forbidden)))
		r := profile(t, s.process, exact)
		s.Advance("done")
		if r.requireExact(5001, 1, 0); hasRing(t, s.process) != streams {
			t.Errorf("with call %d forbidden, a ring is wanted: %v", forbidden, streams)
		}
		r.die() // or it would take the next one's events from the shared sampler
	}
}

func TestChildThatEntersASandboxMakesItsRingFirst(t *testing.T) {
	program := testenv.Build(t, "testdata/sandboxed.c")
	eachWayIn(t, func(t *testing.T, start starter) {
		s := start(t, exec.Command(program, strconv.Itoa(unix.SYS_SOCKET), "fork"))
		r := profile(t, s.process, exact)
		r.of(must(strconv.Atoi(strings.TrimSpace(s.Advance("done"))))(t)).requireExact(5001, 1, 1)
		if !r.lost.Children {
			t.Error("nothing says that its children can have no ring")
		}
	})
}

func TestInjectIntoStaticProgramInContainer(t *testing.T) {
	program := testenv.Build(t, "testdata/rounds.c", "-static")
	cmd := exec.Command("/rounds", "nested:77:5")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Chroot: filepath.Dir(program), Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS,
		Credential: &syscall.Credential{Uid: 65534, Gid: 65534},
	}
	cmd.Dir = "/"
	check(t, os.Chmod(filepath.Dir(program), 0o755))
	s := startInjected(t, cmd)
	r := profile(t, s.process, exact)
	s.Advance("done")
	r.requireExact(77, 10, 0)
}

func TestInjectCoversLibrariesLoadedLater(t *testing.T) {
	program := testenv.Build(t, "testdata/plugins.c")
	eachWayIn(t, func(t *testing.T, start starter) {
		cmd := exec.Command(program, testenv.Library(t, "libstdc++.so.6"), testenv.Copy(t, testenv.Library(t, "libjemalloc.so.2"), t.TempDir()))
		cmd.Env = append(cmd.Environ(), "GLIBC_TUNABLES=glibc.rtld.optional_static_tls=16384") // for jemalloc
		s := start(t, cmd)
		r := profile(t, s.process, exact)
		s.Advance("loaded")
		check(t, Inject(s.process, nil))
		r.requireExpected(s.Advance("done"))
	})
}

func TestEjectRestoresTheCodeAndInjectReusesItsMemory(t *testing.T) {
	s := startInjected(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "pairs:77:5"))
	mappings := must(s.process.Maps())(t)
	library, mapping := findLibrary(t, s.process)
	check(t, Unpatch(s.process))
	if _, err := Open(s.process, library, mapping); !errors.Is(err, ErrDormant) {
		t.Fatalf("Open after Unpatch gave %v, want ErrDormant", err)
	}
	mem := must(openMemory(s.process))(t)
	defer mem.file.Close()
	sites := must(takeSurvey(s.process, mem, nil, nil))(t).targets[0].sites
	if len(sites) == 0 {
		t.Fatal("the survey has no site")
	}
	for _, site := range sites {
		if !mem.holds(site.code.Addr, site.code.Code) {
			t.Errorf("%s is not as in its file", site.Name)
		}
	}
	check(t, errors.Join(Inject(s.process, nil), Inject(s.process, nil)))
	if now := must(s.process.Maps())(t); fmt.Sprint(now) != fmt.Sprint(mappings) {
		t.Errorf("the mappings were\n%v\nand are\n%v", mappings, now)
	}
	r := profile(t, s.process, exact)
	s.Advance("done")
	r.requireExact(77, 5, 0)
}

func TestProgramsOwnOperatorNewKeepsItsWork(t *testing.T) {
	s := start(t, exec.Command(testenv.Build(t, "testdata/own_operators.cc")))
	named := must(allocator.ParseFunctions("free=pool_get"))(t)
	requireError(t, Inject(s.process, named), "registers")
	check(t, Inject(s.process, nil))
	profile(t, s.process, exact).requireExpected(s.Advance("done"))
}

func TestOnlyAnEmptyNamelessFileIsFilled(t *testing.T) {
	named := filepath.Join(t.TempDir(), "precious")
	check(t, os.WriteFile(named, nil, 0o644))
	requireError(t, fillMemfd(named), "replaced")
	if must(os.Stat(named))(t).Size() != 0 {
		t.Error("the file was written")
	}
}

func TestInjectRefuses(t *testing.T) {
	s := start(t, exec.Command(testenv.Build(t, "testdata/operators.cc"), "glibc"))
	requireError(t, Inject(s.process, must(allocator.ParseFunctions("new=main"))(t)), "may throw")

	mem := must(openMemory(s.process))(t)
	defer mem.file.Close()
	entry := must(takeSurvey(s.process, mem, nil, nil))(t).targets[0].sites[0].code
	check(t, mem.write(entry.Addr, []byte{^entry.Code[0]}))
	requireError(t, Inject(s.process, nil), "not as in its file")
	check(t, mem.write(entry.Addr, entry.Code[:1]))
	s.Advance("done")
}

func TestJumpFromAfarIntoThePatchIsRefused(t *testing.T) {
	s := start(t, exec.Command(testenv.Build(t, "testdata/cold.c")))
	requireError(t, Inject(s.process, must(allocator.ParseFunctions("malloc=pool_get"))(t)), "jumps back")
}

func TestDisplacedJumpIsToldFromAReloadedLibrary(t *testing.T) {
	s := startInjected(t, exec.Command(testenv.Build(t, "testdata/rounds.c")))
	c := profile(t, s.process, exact).Control
	atStart, patches := must(c.Reach())(t), must(c.image.patchesInPlace())(t)
	for restored := 0; ; restored++ {
		want := 0 < restored && restored < len(patches)
		if old, fresh := c.Bypassed(atStart), c.Bypassed(must(c.Reach())(t)); old != want || fresh != want {
			t.Errorf("with %d of %d jumps gone, Bypassed gives %v, and %v on a new Reach", restored, len(patches), old, fresh)
		}
		if restored == len(patches) {
			return
		}
		check(t, c.image.write(patches[restored].At, patches[restored].original()))
	}
}

func TestRestlessProgramSurvivesCycles(t *testing.T) {
	for _, name := range []string{"glibc", "jemalloc"} {
		t.Run(name, func(t *testing.T) {
			s := start(t, exec.Command(testenv.Build(t, "testdata/restless.cc", allocators[name]...)))
			for range testenv.StressCycles(20) {
				check(t, Inject(s.process, nil))
				check(t, Unpatch(s.process))
			}
			s.Advance("alive")
		})
	}
}

// abandon ends the tracing thread, as kill -9 would, while it has borrowed a thread and a memfd is open.
func abandon(t *testing.T, p *proc.Process) {
	mem := must(openMemory(p))(t)
	defer mem.file.Close()
	code := must(placeCode(mem, must(takeSurvey(p, mem, nil, nil))(t).spares, must(p.Maps())(t)))(t)
	ended := make(chan error, 1)
	go func() {
		ended <- whileStopped(p, ptrace.Undisturbed, func(ctx context.Context, threads []*ptrace.Thread) error {
			return ptrace.WithCaller(ctx, p, mem.file, threads, code, func(c *ptrace.Caller) error {
				_, err := mapLibrary(c, mem, code)
				if err == nil && !holdsMemfd(t, p) {
					err = errors.New("no memfd is open, so this test would see nothing")
				}
				ended <- err
				runtime.Goexit()
				return nil
			})
		})
	}()
	check(t, <-ended)
	testenv.Eventually(t, "the memfd to be closed", func() bool { return !holdsMemfd(t, p) })
}

func holdsMemfd(t *testing.T, p *proc.Process) bool {
	return slices.ContainsFunc(must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.PID)))(t), func(file string) bool {
		name, _ := os.Readlink(file)
		return strings.Contains(name, libraryName)
	})
}

func TestAbandonedThreadRestoresItself(t *testing.T) {
	program := testenv.Build(t, "testdata/blocked.c")
	for _, call := range []string{"read", "ppoll", "epoll_wait", "nanosleep"} {
		s := start(t, exec.Command(program, call))
		awaitState(t, s.process, "S")
		abandon(t, s.process)
		s.Advance("done")
	}
}

// injectForEver is the life of a process that waits to be killed.
func injectForEver(pid string) {
	number, _ := strconv.Atoi(pid)
	p, err := proc.Open(number)
	for fmt.Println("started"); err == nil; {
		err = errors.Join(Inject(p, nil), Unpatch(p))
	}
	panic(err)
}

func TestKillAtAnyInstantIsHarmless(t *testing.T) {
	program, random := testenv.Build(t, "testdata/restless.cc"), rand.New(rand.NewPCG(1, 2))
	for range testenv.StressCycles(15) {
		// A new process each time, as only the first injection makes system calls.
		s := start(t, exec.Command(program))
		injector := exec.Command(os.Args[0])
		injector.Env, injector.Stderr = append(injector.Environ(), injectorVariable+"="+strconv.Itoa(s.process.PID)), os.Stderr
		output := must(injector.StdoutPipe())(t)
		testenv.Start(t, injector)
		must(bufio.NewReader(output).ReadString('\n'))(t)
		for deadline := time.Now().Add(time.Second); time.Now().Before(deadline) && must(s.process.Status())(t)["TracerPid"] == "0"; {
		}
		unix.Nanosleep(&unix.Timespec{Nsec: random.Int64N(1 << (17 + random.IntN(7)))}, nil)
		injector.Process.Kill()
		requireError(t, injector.Wait(), "killed")

		s.Advance("alive")
		if holdsMemfd(t, s.process) {
			t.Fatal("the memfd was left open")
		}
		check(t, Inject(s.process, nil))
		s.Advance("alive")
		s.Process.Kill()
		s.Wait()
		s.process.Close()
	}
}

func TestInjectionIntoAnExitingProcessSaysItIsGone(t *testing.T) {
	program, random := testenv.Build(t, "testdata/restless.cc"), rand.New(rand.NewPCG(5, 6))
	for range testenv.StressCycles(15) {
		s := start(t, exec.Command(program))
		time.AfterFunc(time.Duration(random.Int64N(int64(60*time.Millisecond))), func() { s.Process.Kill() })
		var err error
		for err == nil {
			if err = Inject(s.process, nil); err == nil {
				err = Unpatch(s.process)
			}
		}
		if !errors.Is(err, proc.ErrGone) {
			t.Errorf("got %v", err)
		}
	}
}
