package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sync/errgroup"

	"github.com/allocprof/allocprof/internal/hook/inline"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

// cycleInline attaches to a busy process again and again. Every third run ends in kill -9.
func cycleInline(t *testing.T, pid int, work func()) {
	t.Helper()
	for cycle := range testenv.StressCycles(4) {
		s := attach(t, pid, "-hook", "inline", "-interval", "4096")
		work()
		if cycle%3 == 1 {
			s.Process.Kill()
			s.Wait()
		} else if s.stop().total("alloc_space") == 0 {
			t.Fatalf("cycle %d saw nothing:\n%s", cycle, s.log())
		}
	}
}

func TestInlineCyclesOnRestlessProgram(t *testing.T) {
	program := start(t, testenv.Build(t, "../../internal/hook/inline/testdata/restless.cc"))
	cycleInline(t, program.Process.Pid, func() { program.Advance("alive") })
	program.Advance("alive")
}

func TestUprobesAfterKilledInjection(t *testing.T) {
	program := start(t, testenv.Build(t, "../../internal/hook/inline/testdata/rounds.c"), "leak:1048576:10")
	killed := attach(t, program.Process.Pid, "-hook", "inline")
	killed.Process.Kill()
	killed.Wait()
	s := attach(t, program.Process.Pid, "-hook", "uprobe")
	program.Advance("done")
	if got := s.stop().total("inuse_space"); got != 10*mib {
		t.Errorf("%d bytes are live, want 10 MiB", got)
	}
}

// startPreloaded starts a program as a service would that carries the hook.
func startPreloaded(t testing.TB, binary string, args ...string) *testenv.Program {
	return startWithLibrary(t, inline.Library(), binary, args...)
}

func startWithLibrary(t testing.TB, contents []byte, binary string, args ...string) *testenv.Program {
	library := filepath.Join(t.TempDir(), "liballocprof.so")
	if err := os.WriteFile(library, contents, 0o644); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(binary, args...)
	cmd.Env = append(os.Environ(), "LD_PRELOAD="+library)
	return testenv.StartProgram(t, cmd)
}

func TestInlineHookSeesDeepBindingsAndNamespaces(t *testing.T) {
	binary, plugin := build(t, "detours.c"), build(t, "plugin.c", "-shared", "-fPIC")
	for name, start := range map[string]func(testing.TB, string, ...string) *testenv.Program{"preloaded": startPreloaded, "injected": start} {
		t.Run(name, func(t *testing.T) {
			program := start(t, binary, plugin)
			s := attach(t, program.Process.Pid, "-hook", "inline")
			printed := program.Advance("bound")
			checkTruth(t, printed, s.heap(), mib)
			program.Advance("loaded")
			s.heap() // which waits until allocprof has caught up
			printed += program.Advance("done")
			checkTruth(t, printed, s.stop(), mib)
		})
	}
}

func TestDeepBindingsAreSeenBehindAWrapper(t *testing.T) {
	binary, plugin := build(t, "detours.c"), build(t, "plugin.c", "-shared", "-fPIC")
	script := `LD_PRELOAD=$LD_PRELOAD:` + build(t, "wrapper.c", "-shared", "-fPIC") + ` exec "$@"`
	result, got := launch(t, nil, "sh", "-c", script, "sh", binary, plugin)
	printed, _, _ := strings.Cut(result.stdout, "bound\n")
	checkTruth(t, printed, got, mib)
}

func TestAllocatorInFrontOfThePreloadedHookLeavesAGap(t *testing.T) {
	script := `LD_PRELOAD=` + testenv.Copy(t, testenv.Library(t, "libjemalloc.so.2"), t.TempDir()) + `:$LD_PRELOAD exec sleep 2`
	if result, _ := launch(t, []string{"-hook", "inline"}, "sh", "-c", script); !strings.Contains(result.stderr, "before its probes were live") {
		t.Errorf("no gap is shown:\n%s", result.stderr)
	}
}

func TestAllocatorThatAPreloadedHookMissesIsReported(t *testing.T) {
	binary, plugin := build(t, "detours.c"), build(t, "plugin.c", "-shared", "-fPIC")
	for attachAfter := range 3 {
		program := startPreloaded(t, binary, plugin)
		steps := []string{"bound", "loaded"}
		for _, step := range steps[:attachAfter] {
			program.Advance(step)
		}
		s := attach(t, program.Process.Pid)
		for _, step := range steps[attachAfter:] {
			if strings.Contains(s.log(), "does not see") {
				t.Errorf("it warns before the second libc is loaded:\n%s", s.log())
			}
			program.Advance(step)
		}
		testenv.Eventually(t, "the drop", func() bool { return s.metric("allocprof_drops_total", "inline_unreached_allocator") == 1 })
		if s.stop(); strings.Count(s.log(), "does not see one of the allocators: use -hook inline") != 1 {
			t.Errorf("want one warning:\n%s", s.log())
		}
	}
}

func TestEachChildOfAForkStormIsSeenWhileAllocprofIsStopped(t *testing.T) {
	const children = 400
	program := startPreloaded(t, testenv.Build(t, "../../internal/hook/inline/testdata/rounds.c"), fmt.Sprint("storm:1048576:", children))
	s := attach(t, program.Process.Pid)
	s.freeze()
	program.Advance("done")
	s.Process.Signal(syscall.SIGCONT)
	got := s.stop()
	if checkWhole(t, got.under("allocate_once")); got.total("alloc_space") != children*mib || strings.Contains(s.log(), "gap") {
		t.Errorf("%d bytes of %d children were seen:\n%s", got.total("alloc_space"), children, s.log())
	}
}

func TestProcessThatLeavesOurNetworkHasARing(t *testing.T) {
	for _, attachFirst := range []bool{true, false} {
		program := start(t, build(t, "lives.c"), "unshare")
		if !attachFirst {
			program.Advance("moved")
		}
		s := attach(t, program.Process.Pid, "-hook", "inline")
		if attachFirst {
			program.Advance("moved")
		}
		checkTruth(t, program.Advance("done"), s.heap(), mib)
		if traps := s.metric("allocprof_calls_total"); traps != 0 {
			t.Errorf("%v calls trapped", traps)
		}
	}
}

// probeEntries puts a uprobe on the first instruction of each function of one process, as bpftrace
// would. The result says how often they were hit, and removes them.
func probeEntries(t *testing.T, pid int, path string, functions ...string) (remove func() (hits uint64)) {
	file, err := link.OpenExecutable(path)
	if err != nil {
		t.Fatal(err)
	}
	counter, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	if err != nil {
		t.Fatal(err)
	}
	count, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.Kprobe, License: "MIT", Instructions: asm.Instructions{
		asm.LoadMapValue(asm.R1, counter.FD(), 0), asm.Mov.Imm(asm.R0, 1), asm.StoreXAdd(asm.R1, asm.R0, asm.DWord), asm.Return(),
	}})
	if err != nil {
		t.Fatal(err)
	}
	var probes []link.Link
	for _, function := range functions {
		probe, err := file.Uprobe(function, count, &link.UprobeOptions{PID: pid})
		if err != nil {
			t.Fatal(err)
		}
		probes = append(probes, probe)
	}
	return func() (hits uint64) {
		for _, probe := range probes {
			probe.Close()
		}
		if err := errors.Join(counter.Lookup(uint32(0), &hits), counter.Close(), count.Close()); err != nil {
			t.Fatal(err)
		}
		return hits
	}
}

func TestAnotherToolMayProbeAnInjectedProcess(t *testing.T) {
	binary := testenv.Build(t, "../../internal/hook/inline/testdata/rounds.c")
	program := start(t, binary, "leak:1048576:10", "nested:1048576:10", "leak:1048576:10")
	s := attach(t, program.Process.Pid, "-hook", "inline")
	remove := probeEntries(t, program.Process.Pid, filepath.Join(filepath.Dir(binary), "libc.so.6"), "malloc", "realloc")
	program.Advance("done")
	program.Advance("done")
	if hits := remove(); hits < 20 {
		t.Errorf("the other tool saw %d calls, want at least 20", hits)
	}
	program.Advance("done")
	if got := s.stop(); got.total("alloc_space") != 40*mib || got.total("inuse_space") != 20*mib {
		t.Errorf("%d bytes were allocated and %d are live, want 40 and 20 MiB:\n%s", got.total("alloc_space"), got.total("inuse_space"), s.log())
	}
}

// musl's free is one jump, so there is no first instruction to leave in place. Linux 7.3 puts no
// breakpoint over our jump; the kernels of `make test-kernels` do.
func TestDisplacedHookMakesNoLeak(t *testing.T) {
	binary := testenv.BuildMusl(t, "../../internal/hook/inline/testdata/rounds.c")
	program := start(t, binary, "pairs:1048576:10")
	s := attach(t, program.Process.Pid, "-hook", "inline")
	musl, _ := filepath.Glob(filepath.Join(filepath.Dir(binary), "ld-musl-*"))
	remove := probeEntries(t, program.Process.Pid, musl[0], "free")
	program.Advance("done")
	got := s.stop()
	if got.total("alloc_space") != 10*mib {
		t.Errorf("%d bytes were allocated, want 10 MiB", got.total("alloc_space"))
	}
	if hits := remove(); got.total("inuse_space") != 0 || strings.Contains(s.log(), "has displaced the inline hook") != (hits > 0) {
		t.Errorf("after %d frees past the hook, %d bytes are live; want none, and a warning of any such free:\n%s", hits, got.total("inuse_space"), s.log())
	}
}

func TestInjectionReachesWhatAPreloadedHookCannot(t *testing.T) {
	program := startPreloaded(t, build(t, "own_allocators.c"))
	s := attach(t, program.Process.Pid, exact(1, "-hook", "inline")...)
	program.Advance("done")
	if got := s.stop().under("wrapped").total("inuse_space"); got != 6400 || !strings.Contains(s.log(), "inline hook") {
		t.Errorf("%d bytes are live, want 6400:\n%s", got, s.log())
	}
	attach(t, program.Process.Pid, "-hook", "uprobe").stop() // which is refused while any jump is left
}

// cycleInlineUnderLoad keeps clients busy with a server throughout, and lets no request fail.
func cycleInlineUnderLoad(t *testing.T, pid int, request func(client, n int) error) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	clients, ctx := errgroup.WithContext(ctx)
	served := make(chan struct{})
	for client := range 2 {
		clients.Go(func() error {
			for n := 0; ctx.Err() == nil; n++ {
				if err := request(client, n); err != nil {
					return err
				}
				select {
				case served <- struct{}{}:
				default:
				}
			}
			return nil
		})
	}
	cycleInline(t, pid, func() {
		for range 200 {
			select {
			case <-served:
			case <-ctx.Done():
				t.Fatalf("a request failed: %v", clients.Wait())
			}
		}
	})
	if stop(); clients.Wait() != nil {
		t.Fatalf("a request failed: %v", clients.Wait())
	}
}

// startInlineServer runs a server until the test ends, and waits until it listens.
func startInlineServer(t *testing.T, address, name string, args ...string) int {
	testenv.Root(t)
	server := exec.Command(testenv.Tool(t, name), args...)
	server.Dir, server.Stderr, server.SysProcAttr = t.TempDir(), os.Stderr, &syscall.SysProcAttr{Setpgid: true}
	testenv.Start(t, server)
	testenv.Watch(t, server, func() string { return "its messages are above" })
	t.Cleanup(func() { syscall.Kill(-server.Process.Pid, syscall.SIGKILL) })
	testenv.Eventually(t, name, func() bool {
		connection, err := net.Dial("tcp", address)
		return err == nil && connection.Close() == nil
	})
	return server.Process.Pid
}

func TestInlineCyclesOnRedis(t *testing.T) {
	address := testenv.FreeAddress(t)
	host, port, _ := net.SplitHostPort(address)
	pid := startInlineServer(t, address, "redis-server", "--bind", host, "--port", port, "--save", "")
	var connections [2]*bufio.ReadWriter
	for i := range connections {
		connection, err := net.Dial("tcp", address)
		if err != nil {
			t.Fatal(err)
		}
		defer connection.Close()
		connections[i] = bufio.NewReadWriter(bufio.NewReader(connection), bufio.NewWriter(connection))
	}
	cycleInlineUnderLoad(t, pid, func(client, n int) error {
		key, value := fmt.Sprint(client, ":", n%1000), strings.Repeat(strconv.Itoa(n), 1+n%300)
		fmt.Fprintf(connections[client], "SET %s %s\r\nGET %[1]s\r\n", key, value)
		connections[client].Flush()
		want := fmt.Sprintf("+OK\r\n$%d\r\n%s\r\n", len(value), value)
		got := make([]byte, len(want))
		if _, err := io.ReadFull(connections[client], got); err != nil || string(got) != want {
			return fmt.Errorf("got %q, %v; want %q", got, err, want)
		}
		return nil
	})
}

func TestInlineCyclesOnNginx(t *testing.T) {
	address, folder := testenv.FreeAddress(t), t.TempDir()
	config := `daemon off; pid nginx.pid; worker_processes 1; events {}
		http { access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
			server { listen ` + address + `; location / { return 200 $uri; } } }`
	if err := os.WriteFile(filepath.Join(folder, "nginx.conf"), []byte(config), 0o644); err != nil {
		t.Fatal(err)
	}
	master, err := proc.Open(startInlineServer(t, address, "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"))
	if err != nil {
		t.Fatal(err)
	}
	defer master.Close()
	var worker int
	testenv.Eventually(t, "the worker", func() bool {
		children, _ := master.ReadFile("children")
		_, err := fmt.Sscan(string(children), &worker)
		return err == nil
	})
	cycleInlineUnderLoad(t, worker, func(client, n int) error {
		path := fmt.Sprintf("/%d/%d", client, n)
		response, err := http.Get("http://" + address + path)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if body, err := io.ReadAll(response.Body); err != nil || string(body) != path {
			return fmt.Errorf("got %q, %v; want %q", body, err, path)
		}
		return nil
	})
}
