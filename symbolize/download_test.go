package symbolize

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestDebuginfodServesDebugAndDwzFiles(t *testing.T) {
	t.Parallel()
	if !inPrivateNetwork(t) {
		return
	}
	program := buildStore(t, "-Wl,--build-id")
	call := callOf(t, program, "malloc")
	served := t.TempDir()
	testenv.Run(t, "dwz", "-m", served+"/shared.debug", "-M", "/nowhere/shared.debug", program, testenv.Copy(t, program, t.TempDir()))
	stripped, debug := split(t, program)
	install(t, debug, served+"/program.debug")

	url := startDebuginfod(t, served, openELF(t, program).BuildID, openELF(t, served+"/shared.debug").BuildID)
	options := Options{DebuginfodURLs: []string{"http://" + testenv.FreeAddress(t), url + "/"}, CacheDir: t.TempDir()}
	s := New(options)
	defer s.Close()
	key := add(t, s, stripped, "")
	s.Resolve(key, call)
	s.Wait(t.Context())
	wantFunctions(t, s.Resolve(key, call), storeFrames...)
	wantProblem(t, s, "")

	options.DebuginfodURLs = options.DebuginfodURLs[:1]
	offline := New(options)
	defer offline.Close()
	wantFunctions(t, offline.Resolve(add(t, offline, stripped, ""), call), storeFrames...)
}

// inPrivateNetwork runs the test again where loopback is the only interface, since debuginfod
// listens on all of them. It reports whether this is that run.
func inPrivateNetwork(t *testing.T) bool {
	const marker = "ALLOCPROF_TEST_PRIVATE_NETWORK"
	if os.Getenv(marker) == "" {
		testenv.Root(t)
		for _, tool := range []string{"debuginfod", "dwz", "gcc"} {
			testenv.Tool(t, tool)
		}
		again := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		again.Env = append(os.Environ(), marker+"=1")
		again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		if output, err := again.CombinedOutput(); err != nil {
			t.Errorf("%v\n%s", err, output)
		}
		return false
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	must(t, err)
	defer unix.Close(socket)
	loopback, err := unix.NewIfreq("lo")
	must(t, err)
	loopback.SetUint16(unix.IFF_UP)
	must(t, unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, loopback))
	return true
}

// startDebuginfod runs the real server until it has found the build IDs, and returns its URL. The
// server listens on every interface, so it gets a network of its own, with a proxy on our loopback.
func startDebuginfod(t *testing.T, folder string, buildIDs ...string) string {
	testenv.Root(t)
	server := exec.Command("sh", "-c", `"$0" ip link set lo up && exec "$@"`, testenv.Tool(t, "busybox"),
		testenv.Tool(t, "debuginfod"), "-F", "-p", "8002", "-d", filepath.Join(t.TempDir(), "db"), folder)
	server.Env = append(os.Environ(), "DEBUGINFOD_URLS=")
	server.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	testenv.Start(t, server)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "127.0.0.1:8002"})
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	proxy.Transport = &http.Transport{DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
		return dialInNetworkOf(server.Process.Pid, address)
	}}
	front := httptest.NewServer(proxy)
	t.Cleanup(front.Close)
	for _, id := range buildIDs {
		testenv.Eventually(t, "debuginfod to index "+id, func() bool {
			response, err := http.Get(front.URL + "/buildid/" + id + "/debuginfo")
			return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
		})
	}
	return front.URL
}

func dialInNetworkOf(pid int, address string) (connection net.Conn, err error) {
	network, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	defer network.Close()
	var dialing sync.WaitGroup
	dialing.Go(func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		if err = unix.Setns(int(network.Fd()), unix.CLONE_NEWNET); err == nil {
			connection, err = net.Dial("tcp", address)
		}
	})
	dialing.Wait()
	return connection, err
}

func TestResolveNeverWaitsForTheNetwork(t *testing.T) {
	program := buildStore(t, "-Wl,--build-id")
	call := callOf(t, program, "malloc")
	_, debug := split(t, program)
	testenv.Run(t, "objcopy", "--strip-debug", program)
	release := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-release:
			http.ServeFile(w, r, debug)
		case <-r.Context().Done():
		}
	}))
	t.Cleanup(server.Close)

	abandoned := newSymbolizer(t, server.URL)
	wantFunctions(t, abandoned.Resolve(add(t, abandoned, program, ""), call), storeSymbol...)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	abandoned.Wait(ended)
	abandoned.Close()

	s := newSymbolizer(t, server.URL)
	key := add(t, s, program, "")
	wantFunctions(t, s.Resolve(key, call), storeSymbol...)
	close(release)
	s.Wait(t.Context())
	wantFunctions(t, s.Resolve(key, call), storeFrames...)

	server.Close()
	s = newSymbolizer(t, server.URL)
	s.Resolve(add(t, s, program, ""), call)
	s.Wait(t.Context())
	wantProblem(t, s, "connection refused")
}
