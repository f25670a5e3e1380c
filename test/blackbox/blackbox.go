// Package blackbox lets tests and benchmarks run allocprof on a host of its own, and ask it over HTTP.
package blackbox

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// PrivateHost returns a command that runs a shell script as a host of its own: a new PID namespace,
// on a root with copies of busybox, the binaries and their libraries, all but the
// libraries at its top. The script has busybox's commands. Killing the command ends the host.
// If the host ends while the test waits, the failure shows its file /log.
func PrivateHost(t testing.TB, script string, binaries ...string) (cmd *exec.Cmd, root string) {
	t.Helper()
	root = t.TempDir()
	for _, folder := range []string{"proc", "sys", "tmp", "dev", "bin", "run", "var/tmp"} {
		os.MkdirAll(filepath.Join(root, folder), 0o755)
	}
	os.WriteFile(filepath.Join(root, "dev/null"), nil, 0o666)
	for _, binary := range append(binaries, testenv.Tool(t, "busybox")) {
		testenv.Copy(t, binary, root)
		needed, _ := exec.Command("ldd", binary).Output()
		for word := range strings.FieldsSeq(string(needed)) {
			if filepath.IsAbs(word) {
				testenv.Copy(t, word, filepath.Join(root, filepath.Dir(word)))
			}
		}
	}
	const enter = `mount -t proc proc "$0/proc" && mount -t sysfs sysfs "$0/sys" && mount --bind /dev/null "$0/dev/null" &&
		exec chroot "$0" /busybox sh -c "/busybox --install -s /bin; export PATH=/bin:/; $1"`
	cmd = exec.Command(testenv.Tool(t, "unshare"), "--pid", "--fork", "--mount", "--kill-child", "sh", "-c", enter, root, script)
	testenv.Watch(t, cmd, func() string {
		log, _ := os.ReadFile(filepath.Join(root, "log"))
		return string(log)
	})
	return cmd, root
}

// Get returns the body of a page, which must be there.
func Get(t testing.TB, address, path string) []byte {
	t.Helper()
	response, err := http.Get("http://" + address + path)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatalf("GET %s: %s, %v: %s", path, response.Status, err, body)
	}
	return body
}

// Metric sums the series whose line holds all the parts. There must be one.
func Metric(t testing.TB, metrics []byte, name string, parts ...string) float64 {
	t.Helper()
	values := Series(t, metrics, name, parts...)
	if len(values) == 0 {
		t.Fatalf("no series of %s has %q in:\n%s", name, parts, metrics)
	}
	var sum float64
	for _, value := range values {
		sum += value
	}
	return sum
}

// Series returns the value of each series whose line holds all the parts.
func Series(t testing.TB, metrics []byte, name string, parts ...string) (values []float64) {
	t.Helper()
	for line := range strings.Lines(string(metrics)) {
		named := strings.HasPrefix(line, name+"{") || strings.HasPrefix(line, name+" ")
		if !named || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
			continue
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
		if err != nil {
			t.Fatalf("%s: %v", line, err)
		}
		values = append(values, value)
	}
	return values
}
