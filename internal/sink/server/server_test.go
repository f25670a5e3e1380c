package server

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/pprof/profile"
	"golang.org/x/crypto/bcrypt"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

// host is a server over two services: web, with two processes, and db.
type host struct {
	*testheap.Heap
	*Server
	t       testing.TB
	web, db *aggregate.Process
	dbBlock aggregate.BlockKey
	stuck   atomic.Bool
	// withSince counts the snapshots that had a cursor, and afterSince runs after each.
	withSince  atomic.Int32
	afterSince func()
	page       http.HandlerFunc
}

func (h *host) Snapshot(options aggregate.SnapshotOptions) *aggregate.Snapshot {
	if options.Since != nil {
		defer h.withSince.Add(1)
		defer h.afterSince()
	}
	return h.Heap.Snapshot(options)
}

func (h *host) start(pid int, comm string, labels map[string]string) *aggregate.Process {
	info := aggregate.ProcessInfo{PID: pid, Comm: comm, Labels: labels, Hook: "uprobe", Allocator: "glibc"}
	h.Report.Targets = append(h.Report.Targets, aggregate.Target{ProcessInfo: info, Coverage: 1})
	return h.Start(info)
}

func newHost(t testing.TB, options Options, prepare ...func(*host)) *host {
	options.Address = "127.0.0.1:0"
	server, err := Listen(options)
	if err != nil {
		t.Fatal(err)
	}
	h := &host{Heap: testheap.New(aggregate.Options{Interval: 1, Retention: time.Minute}), Server: server, t: t, afterSince: func() {}}
	web := map[string]string{"service_name": "web"}
	h.web, h.db = h.start(1, "nginx", web), h.start(3, "db", nil)
	h.Alloc(h.web, 100, "request")
	h.Alloc(h.start(2, "nginx", web), 20, "request")
	h.dbBlock = h.Alloc(h.db, 3, "page<\"\\\n>")
	h.page = func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "page") }
	for _, step := range prepare {
		step(h)
	}
	served := make(chan error)
	go func() {
		served <- server.Serve(Content{
			Source: h, Names: h,
			UI: h.page,
			Healthy: func() error {
				if h.stuck.Load() {
					return errors.New("stuck")
				}
				return nil
			},
		})
	}()
	t.Cleanup(func() {
		if server.Close(); <-served != nil {
			t.Error("Serve failed")
		}
	})
	return h
}

func fetch(client *http.Client, method, address string) (int, string) {
	request, _ := http.NewRequest(method, address, nil)
	response, err := client.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(body)
}

func (h *host) get(path string) (int, string) {
	return fetch(http.DefaultClient, "GET", fmt.Sprint("http://", h.Addr(), path))
}

func (h *host) saved(path string) *exporter.Saved {
	h.t.Helper()
	status, body := h.get(path)
	saved, err := exporter.Read(strings.NewReader(body))
	if err != nil {
		h.t.Fatalf("%s: %d %q: %v", path, status, body, err)
	}
	return saved
}

func totals(p *profile.Profile) string {
	return fmt.Sprint(len(p.Sample), testheap.Total(p, "alloc_space", ""), testheap.Total(p, "inuse_space", ""))
}

func TestProfiles(t *testing.T) {
	h := newHost(t, Options{Labels: map[string]string{"region": "eu"}})
	h.db.Exit()
	for path, want := range map[string]string{
		"/debug/pprof/heap":                       "3 123 120",
		"/debug/pprof/heap?pid=2":                 "1 20 20",
		"/debug/pprof/allocs?service=web":         "2 120 120",
		"/debug/pprof/allocs?service=web&merge=1": "1 120 120",
		"/debug/pprof/heap?service=db&details=1":  "1 3 0",
	} {
		saved := h.saved(path)
		p := saved.Profile
		if got := totals(p); got != want || p.DurationNanos != 0 || !p.Sample[0].HasLabel("region", "eu") {
			t.Errorf("%s: samples, allocated and live are %s, want %s, in\n%v", path, got, want, p)
		}
		if saved.Detailed != strings.Contains(path, "details") || (p.DefaultSampleType == "alloc_space") != strings.Contains(path, "allocs") {
			t.Errorf("%s: detailed %t, default type %s", path, saved.Detailed, p.DefaultSampleType)
		}
	}
	if saved := h.saved("/snapshot?pid=1"); saved.Kind != exporter.KindSnapshot || saved.Snapshot.Processes[0].Blocks[0].Size != 100 {
		t.Errorf("the snapshot is %v", saved.Profile)
	}
	top := testenv.Run(t, "env", "PPROF_TMPDIR="+t.TempDir(), "go", "tool", "pprof", "-top", fmt.Sprint("http://", h.Addr(), "/debug/pprof/heap"))
	if !strings.Contains(top, "120B   100%  request") {
		t.Errorf("go tool pprof printed\n%s", top)
	}
}

func TestScrapersDoNotSeeExpiredBytesAgain(t *testing.T) {
	h := newHost(t, Options{})
	h.db.Exit()
	for range 10 {
		h.Advance(time.Minute)
	}
	plain, merged := h.saved("/debug/pprof/allocs").Profile, h.saved("/debug/pprof/allocs?merge=1").Profile
	if testheap.Total(plain, "alloc_space", "[expired]") != 3 || totals(merged) != "1 120 120" || merged.Sample[0].Label["stack_id"] != nil {
		t.Errorf("plain:\n%v\nmerged:\n%v", plain, merged)
	}
}

func TestDelta(t *testing.T) {
	h := newHost(t, Options{}, func(h *host) {
		h.afterSince = sync.OnceFunc(func() {
			h.Advance(time.Second)
			h.Alloc(h.web, 7000, "request")
			h.db.Free(h.dbBlock, time.Time{})
		})
	})
	p := h.saved("/debug/pprof/heap?seconds=1").Profile
	if got := totals(p); got != "2 7000 6997" || p.DurationNanos != int64(time.Second) {
		t.Errorf("got %s in\n%v", got, p)
	}
}

func TestDeltasAreCappedAndEndWithTheirClients(t *testing.T) {
	h := newHost(t, Options{})
	var clients []net.Conn
	for range maxWaiting {
		clients = append(clients, h.stall("/debug/pprof/heap?seconds=300"))
	}
	testenv.Eventually(t, "all deltas to start", func() bool { return h.withSince.Load() == maxWaiting })
	if status, body := h.get("/debug/pprof/heap?seconds=1"); status != http.StatusServiceUnavailable {
		t.Errorf("one more gives %d %q", status, body)
	}
	if _, metrics := h.get("/metrics"); !strings.Contains(metrics, "\nallocprof_http_refused_total 1\n") {
		t.Error("the refusal is not counted")
	}
	h.saved("/debug/pprof/heap")
	for _, client := range clients {
		client.Close()
	}
	testenv.Eventually(t, "room for a delta", func() bool { status, _ := h.get("/debug/pprof/heap?seconds=1"); return status == http.StatusOK })
}

// stall sends a request, and reads nothing.
func (h *host) stall(path string) net.Conn {
	client := h.dial()
	fmt.Fprintf(client, "GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n", path)
	return client
}

// tinyBuffers makes an answer of some kilobytes block on a client that does not read.
type tinyBuffers struct{ net.Listener }

func (l tinyBuffers) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		conn.(*net.TCPConn).SetWriteBuffer(1)
	}
	return conn, err
}

func TestAStalledClientHoldsNothing(t *testing.T) {
	for _, timeout := range []time.Duration{time.Hour, 50 * time.Millisecond} {
		var closed atomic.Int32
		h := newHost(t, Options{MaxStacks: 2000}, func(h *host) {
			h.listener.Listener, h.writeTimeout = tinyBuffers{h.listener.Listener}, timeout
			h.http.ConnState = func(_ net.Conn, state http.ConnState) {
				if state == http.StateClosed {
					closed.Add(1)
				}
			}
			for i := range 2000 {
				h.Alloc(h.db, 1, fmt.Sprint(rand.Text(), rand.Text(), rand.Text(), rand.Text(), i))
			}
		})
		paths := []string{"/metrics", "/snapshot", "/debug/pprof/heap", "/debug/pprof/allocs"}
		for _, path := range paths {
			h.stall(path)
		}
		if timeout < time.Second {
			testenv.Eventually(t, "the server to hang up", func() bool { return int(closed.Load()) == len(paths) })
		} else if status, _ := h.get("/metrics?service=web"); status != http.StatusOK || totals(h.saved("/debug/pprof/heap?pid=1").Profile) != "1 100 100" {
			t.Errorf("beside stalled clients, /metrics gives %d", status)
		}
	}
}

func TestStatuses(t *testing.T) {
	h := newHost(t, Options{})
	expect := func(want map[string]int) {
		t.Helper()
		for request, status := range want {
			method, path, _ := strings.Cut(request, " ")
			if got, body := fetch(http.DefaultClient, method, fmt.Sprint("http://", h.Addr(), path)); got != status {
				t.Errorf("%s gives %d %q, want %d", request, got, body, status)
			}
		}
	}
	expect(map[string]int{
		"GET /": 200, "GET /any/page": 200, "GET /-/healthy": 200, "GET /-/ready": 503, "POST /": 405, "POST /metrics": 405,
		"GET /debug/pprof/profile": 404, "GET /debug/pprof/heap?pid=99": 404, "GET /snapshot?service=none": 404,
		"GET /debug/pprof/heap?seconds=301": 400, "GET /debug/pprof/heap?seconds=-1": 400, "GET /debug/pprof/heap?pid=x": 400,
		"GET /debug/pprof/heap?merge=maybe": 400, "GET /debug/pprof/heap?merge=1&details=1": 400, "GET /snapshot?seconds=1": 400,
	})
	h.SetReady(true)
	h.stuck.Store(true)
	expect(map[string]int{"GET /-/healthy": 503, "GET /-/ready": 200})
}

func write(t *testing.T, name, contents string) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(contents), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestListenFailsEarly(t *testing.T) {
	taken := newHost(t, Options{})
	for want, options := range map[string]Options{
		"address already in use: stop": {Address: taken.Addr().String()},
		"missing port":                 {Address: "6060"},
		"no such file":                 {WebConfig: filepath.Join(t.TempDir(), "absent.yml")},
		"field users not found":        {WebConfig: write(t, "web.yml", "users: 1")},
		"neither TLS nor":              {WebConfig: write(t, "empty.yml", "# no settings\n")},
		"uses this name":               {Labels: map[string]string{"version": "1"}},
	} {
		if _, err := Listen(options); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want one line with %q", err, want)
		}
	}
}

// secured returns options for TLS and the user ops:sesame, and a client that trusts them.
func secured(t *testing.T) (Options, *http.Client) {
	// httptest has a certificate for 127.0.0.1, and a client that trusts it.
	donor := httptest.NewUnstartedServer(nil)
	donor.EnableHTTP2 = true
	donor.StartTLS()
	defer donor.Close()
	key, _ := x509.MarshalPKCS8PrivateKey(donor.TLS.Certificates[0].PrivateKey)
	hash, _ := bcrypt.GenerateFromPassword([]byte("sesame"), bcrypt.MinCost)
	return Options{WebConfig: write(t, "web.yml", fmt.Sprintf(
		"tls_server_config: {cert_file: %q, key_file: %q}\nbasic_auth_users: {ops: %q}\n",
		write(t, "cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: donor.Certificate().Raw}))),
		write(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))), hash))}, donor.Client()
}

func TestTLSAndPassword(t *testing.T) {
	options, client := secured(t)
	h := newHost(t, options)
	for start, want := range map[string]int{"https://ops:sesame@": 200, "https://ops:wrong@": 401, "https://": 401} {
		status, body := fetch(client, "GET", fmt.Sprint(start, h.Addr(), "/discovery"))
		if status != want || status == 200 && !strings.Contains(body, `"__scheme__":"https"`) {
			t.Errorf("%s gives %d %q, want %d", start, status, body, want)
		}
	}
}

func TestPromtoolAcceptsTheMetricsAndTheManualNamesThem(t *testing.T) {
	h := newHost(t, Options{Labels: map[string]string{"region": "eu"}}, func(h *host) {
		h.Report.Samples, h.Report.Postmortems = 1, map[string]uint64{"oom": 0}
		h.Report.Targets = append(h.Report.Targets, aggregate.Target{Skipped: "no allocator"})
	})
	_, metrics := h.get("/metrics")
	check := exec.Command(testenv.Tool(t, "promtool"), "check", "metrics")
	check.Stdin = strings.NewReader(metrics)
	if printed, err := check.CombinedOutput(); err != nil || !strings.Contains(metrics, `process_resident_memory_bytes{region="eu"}`) {
		t.Errorf("%v: %s\n%s", err, printed, metrics)
	}
	manual, _ := os.ReadFile("../../../docs/metrics.md")
	for line := range strings.Lines(metrics) {
		if words := strings.Fields(line); strings.HasPrefix(line, "# TYPE allocprof_") && !strings.Contains(string(manual), "`"+words[2]+"`") {
			t.Errorf("docs/metrics.md lacks %s", words[2])
		}
	}
}

func TestPrometheusScrapesTheHostAndEachService(t *testing.T) {
	h, address := newHost(t, Options{}), testenv.FreeAddress(t)
	config := write(t, "prometheus.yml", fmt.Sprintf(`
global: {scrape_interval: 1s}
scrape_configs:
  - {job_name: host, static_configs: [{targets: ["%[1]s"]}]}
  - {job_name: services, honor_labels: true, http_sd_configs: [{url: "http://%[1]s/discovery"}]}
`, h.Addr()))
	testenv.Start(t, exec.Command(testenv.Tool(t, "prometheus"), "--config.file", config, "--storage.tsdb.path", t.TempDir(), "--web.listen-address", address))
	await := func(query, want string) {
		testenv.Eventually(t, query+" to be "+want, func() bool {
			var answer struct {
				Data struct{ Result []struct{ Value [2]any } }
			}
			_, body := fetch(http.DefaultClient, "GET", "http://"+address+"/api/v1/query?query="+url.QueryEscape(query))
			json.Unmarshal([]byte(body), &answer)
			return len(answer.Data.Result) == 1 && answer.Data.Result[0].Value[1] == want
		})
	}
	await(`sum(allocprof_inuse_bytes{job="host"})`, "123")
	await(`sum(allocprof_inuse_bytes{job="services"})`, "123")
	await(`sum(allocprof_inuse_bytes{job="services",service_name="db"})`, "3")
	await(`count(allocprof_stack_info{job="services",service_name="web",stack_id!="other"})`, "1")
	h.Alloc(h.web, 5000, "request")
	h.web.Exit()
	await(`allocprof_alloc_bytes_total{job="host"} * on(job, stack_id) group_left allocprof_stack_info{stack="main;request"}`, "5120")
	await(`sum(allocprof_inuse_bytes{job="host"})`, "23")
	await(`sum(resets(allocprof_alloc_bytes_total[5m]))`, "0")
}

func BenchmarkScrapeOf500Processes(b *testing.B) {
	h := newHost(b, Options{}, func(h *host) {
		for pid := range 500 {
			p := h.start(10+pid, fmt.Sprint("service", pid), map[string]string{"executable": "/usr/bin/app", "systemd_unit": fmt.Sprint(pid, ".service")})
			for site := range 50 {
				h.Alloc(p, uint64(1+(pid*7919+site*104729)%100000), strings.Fields(fmt.Sprint("f", site, " g", pid, strings.Repeat(" caller", 28)))...)
			}
		}
	})
	for b.Loop() {
		if status, body := h.get("/metrics"); status != http.StatusOK {
			b.Fatal(body)
		}
	}
}
