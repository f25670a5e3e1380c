package server

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

func (h *host) dial() net.Conn {
	conn, err := net.Dial("tcp", h.Addr().String())
	if err != nil {
		h.t.Fatal(err)
	}
	h.t.Cleanup(func() { conn.Close() })
	return conn
}

// patient takes away the timeouts, which would in the end free what stalled clients hold.
func patient(h *host) {
	h.writeTimeout, h.http.ReadTimeout, h.http.IdleTimeout = time.Hour, time.Hour, time.Hour
}

func expectMetric(t *testing.T, client *http.Client, base, line string) {
	t.Helper()
	if status, metrics := fetch(client, "GET", base+"/metrics"); !strings.Contains(metrics, "\n"+line) {
		t.Errorf("/metrics gives %d, without %q", status, line)
	}
}

func TestHealthAnswersBesideIdleConnections(t *testing.T) {
	const extra = 40
	options, secure := secured(t)
	handshake := secure.Transport.(*http.Transport).TLSClientConfig.Clone()
	handshake.ServerName, handshake.NextProtos = "127.0.0.1", nil
	for name, c := range map[string]struct {
		options Options
		start   string
		idle    func(i int, conn net.Conn)
	}{
		"silent":         {Options{}, "http://", func(int, net.Conn) {}},
		"half a request": {Options{}, "http://", func(_ int, conn net.Conn) { io.WriteString(conn, "GET / HT") }},
		"kept alive":     {Options{}, "http://", func(_ int, conn net.Conn) { io.WriteString(conn, "GET /-/ready HTTP/1.1\r\nHost: localhost\r\n\r\n") }},
		"TLS and a password": {options, "https://ops:sesame@", func(i int, conn net.Conn) {
			if i%32 == 0 {
				io.WriteString(tls.Client(conn, handshake), "GET / HT")
			}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, c.options, patient)
			for i := range maxConnections + extra {
				c.idle(i, h.dial())
			}
			client := &http.Client{Transport: secure.Transport.(*http.Transport).Clone(), Timeout: time.Minute}
			client.Transport.(*http.Transport).MaxConnsPerHost = 1
			base := fmt.Sprint(c.start, h.Addr())
			if status, body := fetch(client, "GET", base+"/-/healthy"); status != http.StatusOK {
				t.Fatalf("/-/healthy gives %d %q", status, body)
			}
			expectMetric(t, client, base, fmt.Sprintf("allocprof_http_dropped_total{reason=\"connections\"} %d\n", extra+1))
		})
	}
}

func TestClientsThatWaitForUsAreKept(t *testing.T) {
	proceed := make(chan struct{})
	var answered atomic.Int32
	h := newHost(t, Options{}, patient, func(h *host) {
		h.page = func(http.ResponseWriter, *http.Request) { <-proceed }
	})
	statuses := make(chan int, maxQueued+1)
	var clients sync.WaitGroup
	for range maxQueued + 1 {
		clients.Go(func() {
			status, _ := h.get("/")
			statuses <- status
			answered.Add(1)
		})
	}
	if status := <-statuses; status != http.StatusServiceUnavailable {
		t.Errorf("one more than the queue holds gets %d", status)
	}
	for range maxConnections {
		h.dial()
	}
	if status, body := fetch(&http.Client{Transport: &http.Transport{}}, "GET", fmt.Sprint("http://", h.Addr(), "/metrics")); status != http.StatusOK {
		t.Errorf("beside a full queue of pages, /metrics gives %d %q", status, body)
	}
	if answered.Load() > 1 {
		t.Errorf("%d requests ended early", answered.Load()-1)
	}
	close(proceed)
	clients.Wait()
	for range maxQueued {
		if status := <-statuses; status != http.StatusOK {
			t.Fatalf("a queued request gets %d", status)
		}
	}
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestStalledClientsHoldBoundedBytes(t *testing.T) {
	const clients, size, limit = 48, 1 << 20, 4 << 20
	options, secure := secured(t)
	// This client never grants an answer more than its first 64 KiB.
	secure.Transport.(*http.Transport).HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}
	for name, c := range map[string]struct {
		options Options
		start   string
	}{"HTTP/1": {Options{}, "http://"}, "HTTP/2": {options, "https://ops:sesame@"}} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, c.options, patient, func(h *host) {
				h.listener.maxHeld = limit
				h.page = func(w http.ResponseWriter, _ *http.Request) { w.Write(make([]byte, size)) }
			})
			base, before := fmt.Sprint(c.start, h.Addr()), liveHeap()
			for range clients {
				// Under HTTP/2 they share a connection, which may be the one that is dropped.
				if response, err := secure.Get(base); err == nil {
					defer response.Body.Close()
				}
			}
			// Half of what they asked for leaves room for the connections' own buffers.
			testenv.Eventually(t, "the dropped answers to be freed", func() bool { return liveHeap()-before < clients*size/2 })
			fresh := &http.Client{Transport: secure.Transport.(*http.Transport).Clone()}
			if status, body := fetch(fresh, "GET", base); status != http.StatusOK || len(body) != size {
				t.Errorf("a client that reads gets %d, and %d bytes", status, len(body))
			}
			expectMetric(t, fresh, base, `allocprof_http_dropped_total{reason="held_bytes"}`)
		})
	}
}

func TestASlowClientIsCounted(t *testing.T) {
	h := newHost(t, Options{}, func(h *host) {
		h.writeTimeout = 200 * time.Millisecond
		h.page = func(w http.ResponseWriter, _ *http.Request) { w.Write(make([]byte, 8<<20)) }
	})
	h.stall("/")
	testenv.Eventually(t, "the drop to be counted", func() bool {
		_, metrics := h.get("/metrics")
		return strings.Contains(metrics, `allocprof_http_dropped_total{reason="timeout"}`)
	})
}

func TestAnAnswerTooLargeToBufferArrivesWhole(t *testing.T) {
	page := bytes.Repeat([]byte(rand.Text()), maxBuffered/20)
	h := newHost(t, Options{}, func(h *host) {
		h.page = func(w http.ResponseWriter, _ *http.Request) { w.Write(page) }
	})
	if status, body := h.get("/"); status != http.StatusOK || body != string(page) {
		t.Errorf("got %d, and %d of %d bytes", status, len(body), len(page))
	}
}
