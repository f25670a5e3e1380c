package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/hook/inline"
	"github.com/allocprof/allocprof/internal/testenv"
)

const (
	deployFolder = "../../deploy/"
	shippedUnit  = deployFolder + "systemd/allocprof.service"
	asNobody     = "/setpriv --reuid 65534 --regid 65534 --clear-groups "
)

func textOf(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// unitSettings returns the values that a systemd unit gives a key.
func unitSettings(t testing.TB, unit, key string) (values []string) {
	t.Helper()
	for line := range strings.Lines(textOf(t, unit)) {
		if value, ok := strings.CutPrefix(line, key+"="); ok {
			values = append(values, strings.TrimSpace(value))
		}
	}
	if len(values) == 0 {
		t.Fatalf("%s has no %s", unit, key)
	}
	return values
}

// withOnly is the start of a command that leaves root with just these capabilities.
func withOnly(capabilities []string) string {
	list := strings.ToLower(strings.ReplaceAll(strings.Join(capabilities, ""), "CAP_", ",+"))
	return "/setpriv --no-new-privs --bounding-set -all" + list + " "
}

// fleetHost is a private host with a leaking program, /service, and an allocprof that listens on $ADDRESS.
type fleetHost struct {
	*exec.Cmd
	t             testing.TB
	root, address string
}

func buildService(t testing.TB) string { return testenv.Build(t, deployFolder+"testdata/service.c") }

func newFleetHost(t testing.TB, service, script string) *fleetHost {
	h := &fleetHost{t: t, address: testenv.FreeAddress(t)}
	h.Cmd, h.root = privateHost(t, "exec >/log 2>&1\n"+script, service, testenv.Tool(t, "setpriv"))
	h.Env = append(os.Environ(), "ADDRESS="+h.address)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the host's log:\n%s", h.log())
		}
	})
	return h
}

func (h *fleetHost) log() string {
	text, _ := os.ReadFile(filepath.Join(h.root, "log"))
	return string(text)
}

// await waits for a series above zero, whose line holds all the parts.
func (h *fleetHost) await(name string, parts ...string) {
	h.t.Helper()
	testenv.Eventually(h.t, fmt.Sprint(name, parts), func() bool {
		values := series(h.t, fetchIfUp("http://"+h.address+"/metrics"), name, parts...)
		return slices.ContainsFunc(values, func(value float64) bool { return value > 0 })
	})
}

func (h *fleetHost) awaitLeak(comm string) {
	h.t.Helper()
	h.await("allocprof_inuse_bytes", `comm="`+comm+`"`, `function="forget_session"`)
}

// fetchIfUp returns nothing while the server is still starting.
func fetchIfUp(url string) []byte {
	response, err := http.Get(url)
	if err != nil {
		return nil
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil
	}
	return body
}

func TestEachCapabilityOfTheUnitIsNeeded(t *testing.T) {
	testenv.Root(t)
	service, granted := buildService(t), unitSettings(t, shippedUnit, "CapabilityBoundingSet")
	static := testenv.Build(t, deployFolder+"testdata/service.c", "-static")
	boot := func(t *testing.T, capabilities []string) *fleetHost {
		h := newFleetHost(t, service, `
			for name in preloaded upgraded; do cp /service /$name; done
			mkdir /old; cp `+filepath.Dir(service)+`/libc.so.6 /old
			`+asNobody+`/service &
			`+asNobody+`/static &
			`+asNobody+`/bin/env LD_PRELOAD=/liballocprof.so /preloaded & preloaded=$!
			`+asNobody+`/bin/env LD_PRELOAD=/old/libc.so.6 /upgraded & upgraded=$!
			until grep -q /old/libc /proc/$upgraded/maps && grep -q liballocprof /proc/$preloaded/maps; do sleep 0.05; done
			rm /old/libc.so.6
			`+withOnly(capabilities)+`/allocprof -all -listen $ADDRESS`)
		os.WriteFile(filepath.Join(h.root, "liballocprof.so"), inline.Library(), 0o644)
		testenv.Run(t, "cp", static, filepath.Join(h.root, "static"))
		testenv.Start(t, h.Cmd)
		return h
	}
	t.Run("together they suffice", func(t *testing.T) {
		h := boot(t, granted)
		for _, comm := range []string{"service", "preloaded", "upgraded"} {
			h.awaitLeak(comm)
		}
		h.await("allocprof_profiled_processes", `hook="inline"`)
	})
	refusesToStart := func(h *fleetHost) {
		testenv.Eventually(h.t, "allocprof to give up", func() bool { return strings.Contains(h.log(), "permission denied") })
	}
	lists := func(as, part string) func(*fleetHost) {
		return func(h *fleetHost) { h.await("allocprof_"+as+"_processes", part) }
	}
	lost := map[string]func(*fleetHost){
		"CAP_BPF": refusesToStart, "CAP_PERFMON": refusesToStart, "CAP_SYS_PTRACE": lists("skipped", "permission denied"),
		"CAP_DAC_OVERRIDE": lists("pages_only", `comm="preloaded"`), "CAP_CHECKPOINT_RESTORE": lists("pages_only", `comm="upgraded"`),
		"CAP_KILL": func(h *fleetHost) {
			testenv.Eventually(h.t, "a warning", func() bool { return strings.Contains(h.log(), "grant CAP_KILL") })
		},
	}
	for i, capability := range granted {
		t.Run("without "+capability, func(t *testing.T) {
			if lost[capability] == nil {
				t.Fatal("nothing shows that it is needed")
			}
			lost[capability](boot(t, slices.Delete(slices.Clone(granted), i, i+1)))
		})
	}
}

func TestDaemonSetAndManualHaveTheUnitsCapabilities(t *testing.T) {
	granted := unitSettings(t, shippedUnit, "CapabilityBoundingSet")
	list := "add: [" + strings.ReplaceAll(strings.Join(granted, ", "), "CAP_", "") + "]"
	if !strings.Contains(textOf(t, deployFolder+"kubernetes/daemonset.yaml"), list) {
		t.Errorf("the DaemonSet lacks %q", list)
	}
	for _, capability := range granted {
		if !strings.Contains(textOf(t, "../../docs/fleet.md"), "| `"+capability+"` |") {
			t.Errorf("the manual has no row for %s", capability)
		}
	}
}

func TestDaemonSetsArgumentsAndProbesWork(t *testing.T) {
	manifest := textOf(t, deployFolder+"kubernetes/daemonset.yaml")
	command := "/allocprof"
	for _, arg := range regexp.MustCompile(`(?m)^ +- (-.*)$`).FindAllStringSubmatch(manifest, -1) {
		command += " " + strings.NewReplacer(":9484", "$ADDRESS", "$(NODE_NAME)", "n1").Replace(arg[1])
	}
	h := newFleetHost(t, buildService(t), "mkdir -p /var/lib/allocprof; /service & "+command)
	testenv.Start(t, h.Cmd)
	h.await("allocprof_inuse_bytes", `function="forget_session"`, `node="n1"`)
	probes := regexp.MustCompile(`httpGet: \{path: (.*),`).FindAllStringSubmatch(manifest, -1)
	if len(probes) != 3 {
		t.Fatalf("probes: %v", probes)
	}
	for _, probe := range probes {
		get(t, h.address, probe[1])
	}
}

// runInstalled does for an installed tree what systemd would, but for its sandbox: it runs the
// unit's command with the unit's capabilities, and listens for its notifications.
func runInstalled(t *testing.T, tree, prefix string) {
	unit := filepath.Join(tree, prefix, "lib/systemd/system/allocprof.service")
	socket := fmt.Sprintf("@allocprof-test-%d-%d", os.Getpid(), time.Now().UnixNano())
	notifications, err := net.ListenPacket("unixgram", socket)
	if err != nil {
		t.Fatal(err)
	}
	defer notifications.Close()
	h := newFleetHost(t, buildService(t), `
		rm /allocprof; cp /service /preloaded; mkdir -p /var/lib/allocprof
		`+asNobody+`/service &
		`+asNobody+`/bin/env LD_PRELOAD=`+prefix+`/lib/allocprof/liballocprof.so /preloaded busy &
		ALLOCPROF_FLAGS="-listen $ADDRESS"
		NOTIFY_SOCKET=`+socket+` WATCHDOG_USEC=300000 `+
		withOnly(unitSettings(t, unit, "CapabilityBoundingSet"))+unitSettings(t, unit, "ExecStart")[0])
	testenv.Run(t, "cp", "-a", tree+"/.", h.root)
	testenv.Start(t, h.Cmd)
	h.awaitLeak("service")
	h.awaitLeak("preloaded")
	h.await("allocprof_profiled_processes", `hook="inline"`)
	h.await("allocprof_build_info", `version="v1.2.3"`)
	notifications.SetDeadline(time.Now().Add(time.Minute))
	for _, want := range []string{"READY=1", "WATCHDOG=1", "WATCHDOG=1"} {
		message := make([]byte, 256)
		if n, _, err := notifications.ReadFrom(message); string(message[:n]) != want {
			t.Fatalf("systemd would hear %q (%v), want %s", message[:n], err, want)
		}
	}
}

func freshClone(t *testing.T) string {
	testenv.Root(t)
	if _, err := os.Stat("../../.git"); err != nil {
		testenv.Missing(t, "a git checkout")
	}
	// Under sudo the checkout is another user's, and only a file can tell git to trust it.
	clone, config := t.TempDir(), filepath.Join(t.TempDir(), "gitconfig")
	os.WriteFile(config, []byte("[safe]\ndirectory = *\n"), 0o644)
	t.Setenv("GIT_CONFIG_GLOBAL", config)
	testenv.Run(t, "git", "clone", "--quiet", "../..", clone)
	return clone
}

func TestMakeInstallFromAFreshClone(t *testing.T) {
	clone, tree := freshClone(t), t.TempDir()
	testenv.Run(t, "make", "-C", clone, "install", "DESTDIR="+tree, "VERSION=v1.2.3")
	runInstalled(t, tree, "/usr/local")
	testenv.Run(t, "make", "-C", clone, "uninstall", "DESTDIR="+tree)
	if left := testenv.Run(t, "find", tree, "-type", "f"); left != "" {
		t.Errorf("uninstall left %s", left)
	}
}

func TestGoInstallKnowsItsVersion(t *testing.T) {
	clone, bin := freshClone(t), t.TempDir()
	testenv.Run(t, "git", "-C", clone, "tag", "v1.2.3")
	testenv.Run(t, "env", "GOBIN="+bin, "go", "-C", clone, "install", "-buildvcs=true", "./cmd/allocprof")
	if got := testenv.Run(t, bin+"/allocprof", "-version"); strings.TrimSpace(got) != "allocprof v1.2.3" {
		t.Errorf("-version prints %q", got)
	}
	summary := testenv.Run(t, "sh", "-c", `"$0" -interval 1 -o "$0.pb.gz" -- "$1" steady 2>&1`, bin+"/allocprof", build(t, "lives.c"))
	if !strings.Contains(summary, "lives.c:") {
		t.Errorf("the summary names no line:\n%s", summary)
	}
}

func TestPackages(t *testing.T) {
	clone, dist, tree := freshClone(t), t.TempDir(), t.TempDir()
	testenv.Run(t, "make", "-C", clone, "package", "DIST="+dist, "ARCHES="+runtime.GOARCH, "VERSION=v1.2.3")
	one := func(pattern string) string {
		found, _ := filepath.Glob(filepath.Join(dist, pattern))
		if len(found) != 1 {
			t.Fatalf("%s: %v", pattern, found)
		}
		return found[0]
	}
	deb := one("allocprof_1.2.3_*.deb")
	testenv.Run(t, "dpkg-deb", "--extract", deb, tree)

	t.Run("the deb does the main job", func(t *testing.T) { runInstalled(t, tree, "/usr") })

	t.Run("the rpm and the tarball have the same files", func(t *testing.T) {
		rpm := testenv.Run(t, "rpm", "--dbpath", t.TempDir(), "-qlp", one("allocprof-1.2.3-*.rpm"))
		tarball := testenv.Run(t, "tar", "-tf", one("allocprof-1.2.3-*.tar.gz"))
		files := strings.Fields(testenv.Run(t, "find", tree+"/usr", "-type", "f", "-printf", "%P\n"))
		if !slices.Contains(files, "bin/allocprof") {
			t.Fatalf("the deb holds %v", files)
		}
		for _, file := range files {
			if !strings.Contains(rpm, "/usr/"+file+"\n") || !strings.Contains(tarball, strings.TrimSuffix(file, ".gz")+"\n") {
				t.Errorf("%s is not in both of\n%s%s", file, rpm, tarball)
			}
		}
		for _, folder := range []string{"/usr", "/usr/bin", "/usr/share/man/man1", "/usr/lib/systemd/system"} {
			if slices.Contains(strings.Fields(rpm), folder) {
				t.Errorf("the rpm claims %s, which is another package's", folder)
			}
		}
	})

	t.Run("systemd accepts the unit and its drop-ins", func(t *testing.T) {
		root := t.TempDir()
		testenv.Run(t, "cp", "-a", tree+"/.", root)
		units := root + "/usr/lib/systemd/system/"
		testenv.Run(t, "cp", "-r", root+"/usr/share/allocprof/systemd", units+"allocprof.service.d")
		os.WriteFile(units+"sysinit.target", []byte("[Unit]\n"), 0o644)
		verify := exec.Command(testenv.Tool(t, "systemd-analyze"), "verify", "--man=no", "--root", root, "allocprof.service")
		if out, err := verify.CombinedOutput(); err != nil || len(bytes.TrimSpace(out)) > 0 {
			t.Errorf("%v\n%s", err, out)
		}
	})

	t.Run("CAP_SYS_ADMIN is granted only where the check fails without it", func(t *testing.T) {
		host, root := privateHost(t, `
			cp /setpriv /usr/bin
			granted() { test -e /etc/systemd/system/allocprof.service.d/sys-admin.conf && echo yes || echo no; }
			/scripts/postinst configure; granted
			/setpriv --bounding-set -perfmon /scripts/postinst configure >/dev/null; granted
			/scripts/prerm upgrade; granted
			/scripts/prerm remove; granted`, testenv.Tool(t, "setpriv"))
		testenv.Run(t, "dpkg-deb", "--extract", deb, root)
		testenv.Run(t, "dpkg-deb", "--control", deb, root+"/scripts")
		if result := finish(t, host); result.stdout != "no\nyes\nyes\nno\n" {
			t.Errorf("%+v", result)
		}
	})
}
