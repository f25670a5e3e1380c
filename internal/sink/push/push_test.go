package push

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/google/pprof/profile"
	pushv1 "github.com/grafana/pyroscope/api/gen/proto/go/push/v1"
	"github.com/grafana/pyroscope/api/gen/proto/go/push/v1/pushv1connect"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

type received struct {
	labels   string
	unpacked int
	*profile.Profile
}

// receiver is Pyroscope's own generated service, with its default limits, in front of a list.
type receiver struct {
	*httptest.Server
	// fault, if not zero, is the connect.Code to answer with.
	fault    atomic.Uint32
	limiter  *rate.Limiter
	mu       sync.Mutex
	profiles []received
	header   http.Header
	attempts []time.Time
}

func newReceiver(t *testing.T) *receiver {
	r, mux := &receiver{limiter: rate.NewLimiter(4<<20, 2<<20)}, http.NewServeMux()
	mux.Handle(pushv1connect.NewPusherServiceHandler(r))
	r.Server = httptest.NewServer(mux)
	t.Cleanup(r.Close)
	return r
}

func (r *receiver) Push(_ context.Context, request *connect.Request[pushv1.PushRequest]) (*connect.Response[pushv1.PushResponse], error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.header, r.attempts = request.Header(), append(r.attempts, time.Now())
	if code := r.fault.Load(); code != 0 {
		return nil, connect.NewError(connect.Code(code), errors.New("as the test asked"))
	}
	if len(request.Msg.Series) != 1 {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("a batch could be stored in part"))
	}
	for _, series := range request.Msg.Series {
		var labels []string
		for _, label := range series.Labels {
			labels = append(labels, label.Name+"="+label.Value)
		}
		p, err := profile.ParseData(series.Samples[0].RawProfile)
		if err != nil || len(series.Samples[0].ID) != 36 {
			return nil, connect.NewError(connect.CodeInvalidArgument, err)
		}
		var unpacked bytes.Buffer
		p.WriteUncompressed(&unpacked)
		got := received{strings.Join(labels, " "), unpacked.Len(), p}
		switch {
		case !r.limiter.AllowN(time.Now(), len(got.labels)+got.unpacked):
			return nil, connect.NewError(connect.CodeResourceExhausted, errors.New("push rate limit exceeded"))
		case len(p.Sample) > 16000 || slices.ContainsFunc(p.Sample, func(s *profile.Sample) bool { return len(s.Label) > 0 }):
			return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("too many samples, or series"))
		}
		r.profiles = append(r.profiles, got)
	}
	return connect.NewResponse(&pushv1.PushResponse{}), nil
}

func (r *receiver) all() []received {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.profiles)
}

func (r *receiver) allocated() (total int64) {
	for _, p := range r.all() {
		total += testheap.Total(p.Profile, "alloc_space", "")
	}
	return total
}

// rig is a running Pusher. Unless the test sets Every, it pushes only on collect and on stop.
type rig struct {
	*Pusher
	heap    *testheap.Heap
	process *aggregate.Process
	stop    func() error
}

func newRig(t *testing.T, options Options) *rig {
	options.Every, options.Logger = cmp.Or(options.Every, time.Hour), slog.New(slog.DiscardHandler)
	p, err := New(options)
	if err != nil {
		t.Fatal(err)
	}
	p.firstRetry, p.lastRetry, p.flushTimeout = 2*time.Millisecond, 64*time.Millisecond, time.Minute
	r := &rig{Pusher: p, heap: testheap.New(aggregate.Options{Interval: 1})}
	r.process = r.heap.Start(aggregate.ProcessInfo{PID: 1, Comm: "app"})
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- p.Run(ctx, r.heap, r.heap) }()
	r.stop = sync.OnceValue(func() error { cancel(); return <-done })
	t.Cleanup(func() { r.stop() })
	return r
}

func (r *rig) step(size uint64) {
	r.heap.Alloc(r.process, size, "work")
	r.heap.Advance(15 * time.Second)
	r.collect(r.heap, r.heap)
}

// metric returns the value of a series, by its name after allocprof_push_, or by its result.
func (r *rig) metric(name string) (value float64) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(r)
	families, _ := registry.Gather()
	for _, family := range families {
		for _, m := range family.Metric {
			if family.GetName() == "allocprof_push_"+name || len(m.Label) > 0 && m.Label[0].GetValue() == name {
				value += m.GetCounter().GetValue() + m.GetGauge().GetValue()
			}
		}
	}
	return value
}

func TestDeltasByService(t *testing.T) {
	server := newReceiver(t)
	r := newRig(t, Options{URL: server.URL + "/", Labels: map[string]string{"region": "eu"}})
	r.step(100)
	worker := aggregate.ProcessInfo{PID: 2, Comm: "nginx", Labels: map[string]string{"service_name": "web"}}
	for range 2 {
		brief := r.heap.Start(worker)
		r.heap.Alloc(brief, 4, "request")
		brief.Exit()
		worker.PID++
	}
	r.heap.Sample(r.process, aggregate.Allocation{Size: 20, Probability: 1, Thread: "worker"}, "work")
	r.heap.Advance(15 * time.Second)
	if err := r.stop(); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, p := range server.all() {
		got = append(got, fmt.Sprint(p.labels, " ", testheap.Total(p.Profile, "alloc_space", ""), testheap.Total(p.Profile, "inuse_space", ""), time.Duration(p.DurationNanos)))
	}
	host, _ := os.Hostname()
	slices.Sort(got)
	if want := []string{
		"__delta__=false __name__=memory comm=app host=" + host + " region=eu service_name=app 100 100 15s",
		"__delta__=false __name__=memory comm=app host=" + host + " region=eu service_name=app 20 120 15s",
		"__delta__=false __name__=memory comm=nginx host=" + host + " region=eu service_name=web 8 0 15s",
	}; !slices.Equal(got, want) || r.metric(sent) != 3 || r.metric("last_success_timestamp_seconds") == 0 {
		t.Errorf("%v were sent:\n%s", r.metric(sent), strings.Join(got, "\n"))
	}
}

func TestPushesOnItsOwn(t *testing.T) {
	server := newReceiver(t)
	r := newRig(t, Options{URL: server.URL, Every: 5 * time.Millisecond})
	r.heap.Alloc(r.process, 100, "work")
	testenv.Eventually(t, "three pushes", func() bool { return len(server.all()) >= 3 })
	if server.allocated() != 100 {
		t.Errorf("%d bytes arrived", server.allocated())
	}
}

func secretFile(t *testing.T, secret string) string {
	path := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(path, []byte(secret), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAuth(t *testing.T) {
	for want, options := range map[string]Options{
		"Basic b3BzOm5ldw== ": {Username: "ops", PasswordFile: secretFile(t, "old")},
		"Bearer new team-a":   {TokenFile: secretFile(t, "old"), Tenant: "team-a"},
	} {
		server := newReceiver(t)
		options.URL = server.URL
		r := newRig(t, options)
		os.WriteFile(options.PasswordFile+options.TokenFile, []byte("new\n"), 0o600)
		r.step(1)
		r.stop()
		if got := server.header.Get("Authorization") + " " + server.header.Get("X-Scope-OrgID"); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestBadOptions(t *testing.T) {
	const address = "http://127.0.0.1:1"
	for want, options := range map[string]Options{
		"not an http":    {URL: "pyroscope:4040"},
		"can see in ps":  {URL: "http://ops:hunter2@127.0.0.1:1"},
		"needs both":     {URL: address, Username: "ops"},
		"leave one out":  {URL: address, Username: "ops", PasswordFile: "a", TokenFile: "b"},
		"no such file":   {URL: address, TokenFile: filepath.Join(t.TempDir(), "absent")},
		"on one line":    {URL: address, TokenFile: secretFile(t, "hunter2\nmore")},
		"uses this name": {URL: address, Labels: map[string]string{"part": "1"}},
	} {
		if _, err := New(options); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want an error with %q and no secret", err, want)
		}
	}
}

func TestAnOutageLosesNothingAndBacksOff(t *testing.T) {
	for _, code := range []connect.Code{connect.CodeUnavailable, connect.CodeResourceExhausted, connect.CodeUnauthenticated} {
		server := newReceiver(t)
		server.fault.Store(uint32(code))
		r := newRig(t, Options{URL: server.URL})
		r.maxAttempts = 1000 // however late the test ends the outage
		for range 10 {
			r.step(7)
		}
		testenv.Eventually(t, "retries", func() bool { return r.metric("failures_total") >= 7 })
		server.fault.Store(0)
		testenv.Eventually(t, "the queue to drain", func() bool { return r.metric(sent) == 10 })
		r.stop()
		if gap := server.attempts[6].Sub(server.attempts[5]); gap < r.lastRetry/2 {
			t.Errorf("%v: the sixth retry came after %v", code, gap)
		}
		inOrder := slices.IsSortedFunc(server.all(), func(a, b received) int { return cmp.Compare(a.TimeNanos, b.TimeNanos) })
		if server.allocated() != 70 || !inOrder || r.metric("queue_bytes") != 0 {
			t.Errorf("%v: %d bytes arrived, in order: %t", code, server.allocated(), inOrder)
		}
	}
}

func TestEveryDropIsCounted(t *testing.T) {
	server := newReceiver(t)
	r := newRig(t, Options{URL: server.URL, QueueBytes: 4000})
	server.fault.Store(uint32(connect.CodeInvalidArgument))
	r.step(1)
	testenv.Eventually(t, "a rejection", func() bool { return r.metric(rejected) == 1 })
	server.Close()
	for range 50 {
		if r.step(1); r.metric("queue_bytes") > 4000 {
			t.Fatalf("%v bytes are queued", r.metric("queue_bytes"))
		}
	}
	err := r.stop()
	if err == nil || !strings.Contains(err.Error(), fmt.Sprintf("last %v profiles", r.metric(shutdown))) {
		t.Errorf("got %v, with %v unsent", err, r.metric(shutdown))
	}
	if r.metric(queueFull) < 30 || r.metric("profiles_total") != 52 {
		t.Errorf("%v of 52 profiles are accounted for, %v of them for a full queue", r.metric("profiles_total"), r.metric(queueFull))
	}
}

func TestOnlyPyroscopeCountsAsSuccess(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"a login page": func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "<html>") },
		"a redirect":   func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, "/login", http.StatusFound) },
		"silence": func(_ http.ResponseWriter, r *http.Request) {
			io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
		},
	} {
		server := httptest.NewServer(handler)
		r := newRig(t, Options{URL: server.URL})
		r.flushTimeout = 100 * time.Millisecond
		r.step(1)
		if err := r.stop(); err == nil || r.metric(shutdown) != 2 {
			t.Errorf("%s: got %v, with %v unsent", name, err, r.metric(shutdown))
		}
		server.Close()
	}
}

func TestLargeProfilesAreSplit(t *testing.T) {
	for _, options := range []Options{{MaxSamples: 70, MaxBytes: 100000}, {MaxSamples: 16000, MaxBytes: 3000}} {
		server := newReceiver(t)
		options.URL = server.URL
		r := newRig(t, options)
		for i := range 500 {
			r.heap.Alloc(r.process, 2, fmt.Sprint("function", i))
		}
		r.heap.Alloc(r.process, 1, strings.Repeat("x", options.MaxBytes))
		r.stop()
		labels := map[string]bool{}
		for _, p := range server.all() {
			if len(p.Sample) > options.MaxSamples || p.unpacked > options.MaxBytes || labels[p.labels] {
				t.Errorf("%s: %d samples in %d bytes, or the labels repeat", p.labels, len(p.Sample), p.unpacked)
			}
			labels[p.labels] = true
		}
		if server.allocated() != 1000 || r.metric(tooLarge) != 1 {
			t.Errorf("%d bytes arrived, and %v profiles were too large", server.allocated(), r.metric(tooLarge))
		}
	}
}

func TestAHeapOverTheBurstArrivesOnce(t *testing.T) {
	server := newReceiver(t)
	r := newRig(t, Options{URL: server.URL})
	r.firstRetry, r.lastRetry = 200*time.Millisecond, time.Second
	for i := range 3000 {
		r.heap.Alloc(r.process, 2, fmt.Sprint(strings.Repeat("long", 250), i))
	}
	if err := r.stop(); err != nil || server.allocated() != 6000 {
		t.Errorf("%d bytes arrived: %v", server.allocated(), err)
	}
}

func TestAProfileThatNeverFitsHoldsUpNoOther(t *testing.T) {
	server := newReceiver(t)
	server.limiter = rate.NewLimiter(1<<30, 5000)
	r := newRig(t, Options{URL: server.URL})
	r.heap.Alloc(r.heap.Start(aggregate.ProcessInfo{PID: 2, Comm: "large"}), 1000, strings.Repeat("x", 5000))
	r.step(7)
	testenv.Eventually(t, "the end of the retries", func() bool { return r.metric(gaveUp) == 1 })
	if r.metric("failures_total") != 10 || server.allocated() != 7 || r.metric("queue_bytes") != 0 {
		t.Errorf("%d bytes arrived, after %v failures", server.allocated(), r.metric("failures_total"))
	}
}

func BenchmarkEncode500Services(b *testing.B) {
	h := testheap.New(aggregate.Options{})
	for pid := range 500 {
		p := h.Start(aggregate.ProcessInfo{PID: pid + 1, Comm: fmt.Sprint("service", pid)})
		for site := range 10 {
			h.Alloc(p, 100, strings.Fields(fmt.Sprint("f", site, strings.Repeat(" caller", 28)))...)
		}
	}
	for b.Loop() {
		encode(h.Snapshot(aggregate.SnapshotOptions{}), h, Options{Protocol: Pyroscope{}, MaxSamples: 16000, MaxBytes: 4 << 20})
	}
}

func TestPagesArePushedByKind(t *testing.T) {
	h := testheap.New(aggregate.Options{})
	p := h.Start(aggregate.ProcessInfo{PID: 1, Comm: "app", Hook: aggregate.NoHook})
	p.Measure(aggregate.Usage{})
	p.AddPage(aggregate.Page{Key: 1, Size: 4096, Probability: 1, Frames: h.Frames("recurse"), Memory: aggregate.StackMemory})
	p.Measure(aggregate.Usage{Anon: 4096})
	all, _, err := encode(h.Snapshot(aggregate.SnapshotOptions{Resident: true}), h, Options{Protocol: Pyroscope{}, MaxSamples: 10, MaxBytes: 1 << 20})
	if err != nil || len(all) != 1 {
		t.Fatal(all, err)
	}
	r := newReceiver(t)
	if _, err := http.Post(r.URL+pushv1connect.PusherServicePushProcedure, "application/proto", bytes.NewReader(all[0].body)); err != nil {
		t.Fatal(err)
	}
	if got := r.all(); len(got) != 1 || !strings.Contains(got[0].labels, "memory=stack") || testheap.Total(got[0].Profile, "resident_space", "recurse") != 4096 {
		t.Errorf("the server has %+v", got)
	}
}
