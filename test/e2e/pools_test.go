package e2e

import (
	"bufio"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/test/blackbox"
)

func isUnused(s sample) bool { return s.stack[0] == "[unused in pool]" }
func isObject(s sample) bool { return !isUnused(s) }

func TestPools(t *testing.T) {
	t.Parallel()
	binary := build(t, "pools.c")
	check := func(t *testing.T, interval int, flags ...string) {
		flags = append(flags, "-resident=false", "-allocator", "pool_get(pool,size), pool_get_large(pool,size), reset=pool_clear")
		program := start(t, binary)
		run := attach(t, program.Process.Pid, exact(interval, flags...)...)
		printed := program.Advance("done")
		got := run.stop()
		checkTruth(t, printed, got.where(isObject), interval)
		checkWhole(t, got)
		for site, truth := range map[string]struct{ blocks, size, unused float64 }{
			"kept": {500, 4096, 96}, "freed": {0, 4096, 0}, "cleared": {500, 4096, 4096}, "large": {1, 2 << 20, 1 << 20},
		} {
			// Five standard deviations of a binomial.
			p := -math.Expm1(-truth.size / float64(interval))
			slack := 5 * truth.unused * math.Sqrt(truth.blocks*(1-p)/p)
			unused := got.where(func(s sample) bool { return isUnused(s) && s.stack[1] == site })
			if bytes := float64(unused.total("inuse_space")); math.Abs(bytes-truth.blocks*truth.unused) > slack || unused.total("alloc_space") > 0 {
				t.Errorf("%s has %.0f unused bytes, want %.0f ± %.0f, and none allocated:\n%v", site, bytes, truth.blocks*truth.unused, slack, unused)
			}
		}
	}
	eachMechanism(t, func(t *testing.T, mechanism string) { check(t, 16384, "-mechanism", mechanism) })
	t.Run("exact", func(t *testing.T) { check(t, 1) })
}

func TestTheRecipeForAPR(t *testing.T) {
	t.Parallel()
	flags := exact(1, "-allocator", blackbox.Recipe(t, "apr"))
	result, got := launch(t, flags, build(t, "apr.c", "-I/usr/include/apr-1.0", "libapr-1.so.0"))
	checkTruth(t, result.stdout, got.where(isObject), 1)
}

// An unfinished request holds a buffer for its header, which must end with the connection's pool.
func TestTheRecipeForNginx(t *testing.T) {
	t.Parallel()
	const connections, buffer = 20, 3000
	folder, address := t.TempDir(), testenv.FreeAddress(t)
	config := `daemon off; master_process off; pid nginx.pid; events {}
		http { access_log off; client_header_buffer_size %d; connection_pool_size 8k; request_pool_size 16k;
		server { listen %s; return 200 ok; }
		client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .; }`
	if err := os.WriteFile(filepath.Join(folder, "nginx.conf"), fmt.Appendf(nil, config, buffer, address), 0o644); err != nil {
		t.Fatal(err)
	}
	pid := startInlineServer(t, address, "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr")
	run := attach(t, pid, exact(1, "-allocator", blackbox.Recipe(t, "nginx"))...)
	var open []net.Conn
	for range connections {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		fmt.Fprint(conn, "GET / HTTP/1.0\r\n")
		open = append(open, conn)
	}
	var got samples
	testenv.Eventually(t, "the two pools of each connection, counted once", func() bool {
		got = run.heap()
		return got.total("inuse_space") == connections*(8192+16384)
	})
	buffers := got.where(func(s sample) bool { return s.stack[0] == "ngx_create_temp_buf" }).total("inuse_space")
	if buffers < connections*buffer || got.where(isUnused).total("inuse_space") == 0 {
		t.Errorf("%d bytes are in buffers:\n%v", buffers, got)
	}
	for _, conn := range open {
		fmt.Fprint(conn, "\r\n")
		if _, err := http.ReadResponse(bufio.NewReader(conn), nil); err != nil {
			t.Fatal(err)
		}
	}
	testenv.Eventually(t, "the pools to end", func() bool { return run.heap().total("inuse_space") == 0 })
	if run.stop(); strings.Contains(run.log(), "warning") {
		t.Error(run.log())
	}
}
