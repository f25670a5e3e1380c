package bench

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"regexp"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/google/pprof/profile"
	pushv1 "github.com/grafana/pyroscope/api/gen/proto/go/push/v1"
	"github.com/grafana/pyroscope/api/gen/proto/go/push/v1/pushv1connect"

	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
	"github.com/allocprof/allocprof/test/blackbox"
)

var soakLength = flag.Duration("soak", 20*time.Minute, "how long the soak runs; tables fill for the first 10 minutes")

// store is a push receiver that can go away.
type store struct {
	address string
	server  *http.Server

	mu sync.Mutex
	// lost is the part of bytes that came under the [lost] frame.
	profiles, samples, bytes, lost float64
}

func (s *store) Push(_ context.Context, request *connect.Request[pushv1.PushRequest]) (*connect.Response[pushv1.PushResponse], error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, series := range request.Msg.Series {
		p, err := profile.ParseData(series.Samples[0].RawProfile)
		if err != nil {
			return nil, connect.NewError(connect.CodeInvalidArgument, err)
		}
		s.profiles++
		s.samples += float64(len(p.Sample))
		s.bytes += float64(testheap.Total(p, "alloc_space", ""))
		s.lost += float64(testheap.Total(p, "alloc_space", "[lost]"))
	}
	return connect.NewResponse(&pushv1.PushResponse{}), nil
}

func (s *store) setUp(t *testing.T, up bool) {
	switch {
	case up && s.server == nil:
		listener, err := net.Listen("tcp", s.address)
		check(t, err)
		_, handler := pushv1connect.NewPusherServiceHandler(s)
		s.server = &http.Server{Handler: handler}
		go s.server.Serve(listener)
	case !up && s.server != nil:
		check(t, s.server.Shutdown(context.Background()))
		s.server = nil
	}
}

// stalls are sent by scrapers that then neither read nor hang up.
var stalls = []string{
	"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n",
	"GET /debug/pprof/allocs HTTP/1.1\r\nHost: localhost\r\n\r\n",
	"GET /metrics HTTP/1.1\r\nHo",
}

func stall(t *testing.T, address, request string) {
	conn, err := net.Dial("tcp", address)
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	conn.(*net.TCPConn).SetReadBuffer(1)
	io.WriteString(conn, request)
}

func TestSoak(t *testing.T) {
	const steps = 240
	receiver := &store{address: testenv.FreeAddress(t)}
	defer receiver.setUp(t, false)
	h := newHost(t, testenv.Build(t, "testdata/tenant.c"), hookLibrary)
	h.startTenants(30, "quiet", "quiet", "")
	h.startTenants(1, "hot", "hot", "")
	h.startTenants(1, "preloaded", "hot", "LD_PRELOAD=/"+filepath.Base(hookLibrary))
	h.startTenants(1, "forking", "forking", "")
	h.startChurn()
	h.profileAll("-postmortems /last -keep 10 -push-every 5s -push http://" + receiver.address)

	heading(fmt.Sprintf("A soak of %v:", *soakLength), "Time", "Receiver", "RSS", "File descriptors", "Goroutines", "Push queue", "Samples")
	var rss, files series
	start := time.Now()
	for step := range steps {
		// One outage in each quarter, so that the quarters that are compared differ only in age.
		up := step%(steps/4) < steps/8 || step%(steps/4) >= steps*3/16
		receiver.setUp(t, up)
		if step%2 == 0 {
			stall(t, h.address, stalls[step/2%len(stalls)])
		}
		time.Sleep(time.Until(start.Add(*soakLength * time.Duration(step+1) / steps)))
		metric := h.scrape()
		rss, files = append(rss, metric("process_resident_memory_bytes")/mib), append(files, metric("process_open_fds"))
		if (step+1)%(steps/12) == 0 {
			row(time.Since(start).Round(time.Second).String(), map[bool]string{true: "up", false: "down"}[up],
				exactly(rss[step]).in(" MiB"), fmt.Sprint(files[step]), fmt.Sprint(metric("go_goroutines")),
				exactly(metric("allocprof_push_queue_bytes")/mib).in(" MiB"), exactly(metric("allocprof_samples_total")).in(""))
		}
	}
	h.stopTenants()
	heading("Medians:", "What", "Second quarter", "Third", "Last")
	checkFlat(t, "RSS, MiB", rss)
	checkFlat(t, "File descriptors", files)
	checkAccounts(t, h, receiver)
}

// checkFlat allows the last quarter 5% over the third.
func checkFlat(t *testing.T, what string, s series) {
	quarter := func(i int) float64 { return s[i*len(s)/4 : (i+1)*len(s)/4].median() }
	row(what, exactly(quarter(1)).in(""), exactly(quarter(2)).in(""), exactly(quarter(3)).in(""))
	if quarter(3) > 1.05*quarter(2) {
		t.Errorf("%s: not flat", what)
	}
}

var dropLines = regexp.MustCompile(`allocprof_drops_total\{reason="(\w+)"\} ([1-9].*)`)

// checkAccounts requires that what was sampled has arrived, or was counted as lost.
func checkAccounts(t *testing.T, h *host, receiver *store) {
	time.Sleep(15 * time.Second) // for the last children to end, and a push after that
	testenv.Eventually(t, "the push queue to empty", func() bool { return h.scrape()("allocprof_push_queue_bytes") == 0 })
	metric := h.scrape()
	receiver.mu.Lock()
	defer receiver.mu.Unlock()
	sampled, sent := metric("allocprof_sampled_bytes_total"), metric("allocprof_push_profiles_total", `"sent"`)
	unsent, failures := metric("allocprof_push_profiles_total")-sent, metric("allocprof_push_failures_total")
	heading("Accounts:", "What", "allocprof says", "The receiver got")
	row("Bytes sampled", exactly(sampled).in(""), exactly(receiver.bytes).in(""))
	row("Profiles sent", exactly(sent).in(""), exactly(receiver.profiles).in(""))
	row("Events dropped", exactly(metric("allocprof_drops_total")).in(""), exactly(receiver.lost).in(" bytes under `[lost]`"))
	for _, drop := range dropLines.FindAllSubmatch(blackbox.Get(t, h.address, "/metrics"), -1) {
		row("Of those, `"+string(drop[1])+"`", string(drop[2]), "")
	}
	row("Profiles dropped; requests failed", fmt.Sprint(unsent, "; ", failures), "")
	row("Last profiles kept", fmt.Sprint(metric("allocprof_postmortems_total")), "")

	rounding := receiver.samples // each value in a profile is a whole number
	switch {
	case sampled == 0 || failures == 0:
		t.Error("the soak did not happen: it needs samples, and pushes that failed")
	case sent != receiver.profiles:
		t.Error("profiles were lost or sent twice")
	case receiver.bytes-receiver.lost > sampled+rounding:
		t.Error("more bytes arrived than were sampled")
	case receiver.bytes < sampled-rounding && unsent == 0:
		t.Error("bytes are missing, and no dropped profile accounts for them")
	case receiver.lost > 0 && metric("allocprof_drops_total") == 0:
		t.Error("bytes were lost, and no drop was counted")
	}
}
