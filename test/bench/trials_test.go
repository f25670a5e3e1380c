package bench

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/testenv"
)

// service starts a program with private libraries, and returns its processes and a load for it.
type service func(t *testing.T, libraryPath string) (pids []int, load func())

func TestTrials(t *testing.T) {
	heading("Shares of allocated bytes, at the default settings:",
		"Program", "Run as", "Allocator", "Hook", "Allocated", "Whole stack", "And a named leaf", "And every frame named", "Frames named")
	for _, trial := range []struct {
		name  string
		start service
	}{{"Redis", redisService}, {"nginx", nginxService}, {"PostgreSQL", postgresService}, {"musl in an overlay container", muslService}} {
		for _, flags := range []string{"", " -hook inline"} {
			t.Run(trial.name+flags, func(t *testing.T) {
				libraries := privateLibraries(t, "libc.so.6", "libstdc++.so.6", "libjemalloc.so.2")
				check(t, os.Chmod(filepath.Dir(libraries), 0o755)) // for servers that give up root
				pids, load := trial.start(t, "LD_LIBRARY_PATH="+libraries)
				s := attach(t, flags, pids...)
				load()
				reportTrial(trial.name, "-p PID"+flags, s, s.stop())
			})
		}
	}
	commandTrial := func(t *testing.T, name string, command ...string) result {
		s := newSession(t, append([]string{"--"}, command...)...)
		s.start(func() { testenv.Start(t, s.Cmd) })
		r := s.wait()
		reportTrial(name, "-- COMMAND", s, r)
		return r
	}
	t.Run("Node.js", func(t *testing.T) {
		node := requireNode(t)
		commandTrial(t, "Node.js", node, testdata(t, "load.js"))
		r := commandTrial(t, "Node.js with `--perf-basic-prof`", node, "--perf-basic-prof", "--interpreted-frames-native-stack", testdata(t, "load.js"))
		os.Remove(fmt.Sprintf("/tmp/perf-%d.map", r.Sample[0].NumLabel["pid"][0]))
	})
	t.Run("Rust", func(t *testing.T) {
		binary := filepath.Join(t.TempDir(), "load")
		testenv.Run(t, "rustc", "-O", "-o", binary, "testdata/load.rs")
		commandTrial(t, "Rust, optimised", binary)
	})
}

// requireNode returns the path of node, and fails if its major version is below minNodeVersion.
func requireNode(t *testing.T) string {
	const minNodeVersion = 26
	node := testenv.Tool(t, "node")
	version := strings.TrimSpace(testenv.Run(t, node, "-p", "process.versions.node"))
	major, _, _ := strings.Cut(version, ".")
	if number(t, major) < minNodeVersion {
		t.Fatalf("%s is Node.js %s: put version %d first on the PATH, as from `micromamba create -p DIR -c conda-forge nodejs=%[3]d`", node, version, minNodeVersion)
	}
	return node
}

var (
	chosenHook = regexp.MustCompile(`: ([^:]+) allocator, (\w+) hook`)
	nameless   = regexp.MustCompile(`\+0x[0-9a-f]+$`)
)

func reportTrial(name, runAs string, s *session, r result) {
	const allocSpace = 1
	var all, whole, namedLeaf, named, namedFrames float64
	for _, sample := range r.Sample {
		var functions []string
		for _, location := range sample.Location {
			functions = append(functions, location.Line[0].Function.Name)
		}
		bytes := float64(sample.Value[allocSpace])
		if all += bytes; slices.Contains([]string{"[truncated]", "[lost]", "[other]", "[expired]"}, functions[len(functions)-1]) {
			continue
		}
		whole += bytes
		first := slices.IndexFunc(functions, nameless.MatchString)
		if first != 0 {
			namedLeaf += bytes
		}
		if first < 0 {
			named += bytes
		}
		namedFrames += bytes * float64(len(slices.DeleteFunc(functions, nameless.MatchString))) / float64(len(sample.Location))
	}
	share := func(bytes float64) string { return fmt.Sprintf("%.1f%%", 100*bytes/all) }
	chosen := chosenHook.FindStringSubmatch(s.announcement)
	row(name, "`"+runAs+"`", chosen[1], chosen[2], human.Bytes(all), share(whole), share(namedLeaf), share(named), share(namedFrames))
}

func childrenOf(t *testing.T, pid int) (children []int) {
	list, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
	check(t, err)
	for child := range strings.FieldsSeq(string(list)) {
		children = append(children, int(number(t, child)))
	}
	return children
}

// startServer returns once a server listens. SIGINT ends it, so that it takes its workers with it.
func startServer(t *testing.T, address string, command ...string) *os.Process {
	cmd := exec.Command("env", command...)
	cmd.Dir = "/"
	testenv.Start(t, cmd)
	t.Cleanup(func() {
		cmd.Process.Signal(syscall.SIGINT)
		cmd.Wait()
	})
	testenv.Eventually(t, cmd.String(), func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return cmd.Process
}

func redisService(t *testing.T, libraryPath string) ([]int, func()) {
	pid, benchmark := startRedis(t, func(command ...string) *testenv.Program {
		return startProgram(t, append([]string{"env", libraryPath}, command...)...)
	})
	return []int{pid}, func() { testenv.Run(t, "redis-benchmark", benchmark(200000)...) }
}

const nginxConfig = `daemon off; worker_processes 2; pid pid; events {}
http {
	access_log off; gzip on; gzip_types *;
	client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
	server { listen %s; return 200 "A page that is long enough to be compressed.\n"; }
}`

// startNginx returns once the server has its workers.
func startNginx(t *testing.T, libraryPath string) (_ *os.Process, address string) {
	folder, address := t.TempDir(), testenv.FreeAddress(t)
	check(t, os.WriteFile(filepath.Join(folder, "nginx.conf"), fmt.Appendf(nil, nginxConfig, address), 0o644))
	master := startServer(t, address, libraryPath, testenv.Tool(t, "nginx"), "-p", folder, "-e", "stderr", "-c", "nginx.conf")
	testenv.Eventually(t, "nginx's workers", func() bool { return len(childrenOf(t, master.Pid)) == 2 })
	return master, address
}

func nginxService(t *testing.T, libraryPath string) ([]int, func()) {
	master, address := startNginx(t, libraryPath)
	return append([]int{master.Pid}, childrenOf(t, master.Pid)...), func() {
		for request := range 4000 {
			if request == 2000 {
				master.Signal(syscall.SIGHUP) // forks new workers
			}
			response, err := http.Get("http://" + address)
			check(t, err)
			io.Copy(io.Discard, response.Body)
			response.Body.Close()
		}
	}
}

// startPostgres returns the server's PID, and a function that gives the command line of a client.
func startPostgres(t *testing.T, libraryPath string) (pid int, client func(tool string, args ...string) []string) {
	tools, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	if len(tools) == 0 {
		testenv.Missing(t, "PostgreSQL")
	}
	folder, address := t.TempDir(), testenv.FreeAddress(t)
	host, port, _ := net.SplitHostPort(address)
	const nobody = 65534
	check(t, os.Chown(folder, nobody, nobody))
	check(t, os.Chmod(filepath.Dir(folder), 0o755))
	asNobody := func(tool string, args ...string) []string {
		return append([]string{"setpriv", fmt.Sprint("--reuid=", nobody), fmt.Sprint("--regid=", nobody), "--clear-groups",
			filepath.Join(tools[0], tool), "-D", folder}, args...)
	}
	testenv.Run(t, "env", append([]string{"-C", "/"}, asNobody("initdb", "--no-sync", "-A", "trust", "-U", "postgres")...)...)
	server := startServer(t, address, append([]string{libraryPath}, asNobody("postgres", "-F", "-h", host, "-p", port, "-k", folder)...)...)
	client = func(tool string, args ...string) []string {
		return slices.Concat([]string{filepath.Join(tools[0], tool)}, args, []string{"-h", host, "-p", port, "-U", "postgres", "postgres"})
	}
	testenv.Eventually(t, "PostgreSQL", func() bool { return exec.Command("env", client("psql", "-l")...).Run() == nil })
	return server.Pid, client
}

func postgresService(t *testing.T, libraryPath string) ([]int, func()) {
	pid, client := startPostgres(t, libraryPath)
	return []int{pid}, func() {
		testenv.Run(t, "env", client("pgbench", "-i", "-s", "2")...)
		testenv.Run(t, "env", client("pgbench", "-c", "4", "-t", "1000")...)
		testenv.Run(t, "env", client("pgbench", "-C", "-S", "-t", "50")...) // a new process for each query
	}
}

func muslService(t *testing.T, _ string) ([]int, func()) {
	binary, layers := testenv.BuildMusl(t, "testdata/words.c"), t.TempDir()
	// The image holds the program and its loader, at the path that the program names.
	const enter = `mkdir -p lower"$0" upper work root && cp "$0"/* lower"$0" &&
		mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work root && exec chroot root "$1"`
	container := startProgram(t, "env", "-C", layers, testenv.Tool(t, "unshare"), "--pid", "--fork", "--mount", "--kill-child",
		"sh", "-c", enter, filepath.Dir(binary), binary)
	return childrenOf(t, container.Process.Pid), func() { container.Advance("done") }
}
