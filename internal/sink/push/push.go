// Package push sends heap profiles to Pyroscope, or to an OTLP receiver.
package push

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

// Options configures a Pusher. Secrets come from files, which are read again for each request.
type Options struct {
	// URL is the server's base address, such as http://pyroscope:4040.
	URL string
	// Protocol is Pyroscope by default.
	Protocol Protocol
	// Username and PasswordFile give basic auth; TokenFile, a bearer token; Tenant, X-Scope-OrgID.
	Username, PasswordFile, TokenFile, Tenant string
	// Labels are added to every profile, with "host" unless they have it.
	Labels map[string]string
	// Every is the time between pushes; 15 s by default.
	Every time.Duration
	// MaxSamples and MaxBytes limit a profile, unpacked. They default to Pyroscope's 16,000, and to 1 MiB:
	// half its burst of 2 MiB, which a tenant's hosts share and above which it answers 429 for ever.
	MaxSamples, MaxBytes int
	// QueueBytes limits the compressed profiles that wait to be sent; 16 MiB by default.
	QueueBytes int
	Logger     *slog.Logger
}

// The fates of a profile.
const (
	sent      = "sent"
	rejected  = "rejected"
	queueFull = "queue_full"
	tooLarge  = "too_large"
	gaveUp    = "gave_up"
	shutdown  = "shutdown"
)

const (
	// Without hostLabel, the profiles of one service on many hosts would be one series.
	hostLabel = "host"
	// maxParallel is the number of requests under way. A store may take half a second to answer each.
	maxParallel = 32
)

// Pusher sends what was allocated since its last profile, and what is live, for each set of labels.
// It is a prometheus.Collector of its own figures.
type Pusher struct {
	options Options
	client  *client
	cursor  aggregate.Cursor
	// A failed request is tried again after firstRetry, and then twice as long, up to lastRetry.
	firstRetry, lastRetry time.Duration
	maxAttempts           int
	// flushTimeout is how long the last push may hold up the exit.
	flushTimeout time.Duration
	wake         chan struct{}

	mu sync.Mutex
	// queue is oldest first. queued is its bytes, and those of the requests under way.
	queue                      []*series
	queued                     int
	results                    map[string]uint64
	failures                   uint64
	lastSuccess, lastRejection time.Time
}

// New checks the options and the secrets. It does not contact the server.
func New(options Options) (*Pusher, error) {
	if err := labelset.Check(options.Labels); err != nil {
		return nil, err
	}
	host, err := os.Hostname()
	if err != nil {
		return nil, fmt.Errorf("push: %w", err)
	}
	labels := map[string]string{hostLabel: host}
	maps.Copy(labels, options.Labels)
	options.Labels, options.Protocol = labels, cmp.Or[Protocol](options.Protocol, Pyroscope{})
	client, err := newClient(options)
	if err != nil {
		return nil, err
	}
	options.Every = cmp.Or(options.Every, 15*time.Second)
	options.MaxSamples = cmp.Or(options.MaxSamples, 16000)
	options.MaxBytes = cmp.Or(options.MaxBytes, 1<<20)
	options.QueueBytes = cmp.Or(options.QueueBytes, 16<<20)
	options.Logger = cmp.Or(options.Logger, slog.Default())
	return &Pusher{
		options: options, client: client, wake: make(chan struct{}, 1),
		firstRetry: time.Second, lastRetry: time.Minute, maxAttempts: 10, flushTimeout: 5 * time.Second,
		results: map[string]uint64{sent: 0, rejected: 0, queueFull: 0, tooLarge: 0, gaveUp: 0, shutdown: 0},
	}, nil
}

// Run pushes until ctx ends, and then once more, for up to 5 s. The source and the names must work
// until it returns. The error says how many profiles the last push left unsent.
func (p *Pusher) Run(ctx context.Context, source exporter.Source, names exporter.Resolver) error {
	defer p.cursor.Close()
	defer p.client.http.CloseIdleConnections()
	// A request under way outlives ctx: cut short, it might be stored and yet be sent again.
	requests, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer abort()
	var sender sync.WaitGroup
	sender.Go(func() { p.sendUntil(ctx, requests) })

	ticker := time.NewTicker(p.options.Every)
	defer ticker.Stop()
	for ctx.Err() == nil {
		select {
		case <-ticker.C:
			p.collect(source, names)
		case <-ctx.Done():
		}
	}
	p.collect(source, names)
	defer time.AfterFunc(p.flushTimeout, abort).Stop()
	sender.Wait()
	last := p.drain(requests)
	// A rate limit lifts within moments, unlike an outage.
	for ; last.throttled && requests.Err() == nil; last = p.drain(requests) {
		select {
		case <-time.After(p.firstRetry / 2):
		case <-requests.Done():
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	unsent, err := len(p.queue), last.err
	if unsent == 0 {
		return nil
	}
	p.results[shutdown] += uint64(unsent)
	p.queue, p.queued = nil, 0
	return fmt.Errorf("push the last %d profiles to %s: %w: check the server and the credentials", unsent, p.options.URL, err)
}

func (p *Pusher) collect(source exporter.Source, names exporter.Resolver) {
	snapshot := source.Snapshot(aggregate.SnapshotOptions{Since: &p.cursor, Resident: true})
	encoded, oversized, err := encode(snapshot, names, p.options)
	if err != nil {
		p.options.Logger.Error("cannot build a profile to push", "error", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.results[tooLarge] += uint64(oversized)
	for _, s := range encoded {
		p.queue, p.queued = append(p.queue, s), p.queued+len(s.body)
	}
	for p.queued > p.options.QueueBytes && len(p.queue) > 0 {
		p.queued -= len(p.queue[0].body)
		p.queue[0], p.queue = nil, p.queue[1:]
		p.results[queueFull]++
	}
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

func (p *Pusher) sendUntil(ctx, requests context.Context) {
	var backoff, asked time.Duration
	for {
		wake, timer := p.wake, (<-chan time.Time)(nil)
		if backoff > 0 {
			// The spread keeps a fleet from coming back all at once.
			wake, timer = nil, time.After(max(backoff/2+rand.N(backoff/2), min(asked, p.lastRetry)))
		}
		select {
		case <-wake:
		case <-timer:
		case <-ctx.Done():
			return
		}
		round := p.drain(requests)
		switch {
		case round.err != nil && backoff == 0 && ctx.Err() == nil:
			p.options.Logger.Warn("push failed; queueing profiles and trying again", "url", p.options.URL, "error", round.err)
		case round.err == nil && backoff > 0:
			p.options.Logger.Info("push works again", "url", p.options.URL)
		}
		switch asked = round.wait; {
		case round.err == nil:
			backoff = 0
		case round.progressed:
			backoff = p.firstRetry
		default:
			backoff = min(max(2*backoff, p.firstRetry), p.lastRetry)
		}
	}
}

// round is the result of one pass over the queue. Its outcome is the last that calls for a retry.
type round struct {
	outcome
	progressed bool
}

// drain tries each profile of the queue once, and stops early if the server seems down.
// A profile that fails holds back only the later ones of its own labels.
func (p *Pusher) drain(ctx context.Context) (r round) {
	held := map[string]bool{}
	for batch := p.take(held); len(batch) > 0; batch = p.take(held) {
		outcomes := make([]outcome, len(batch))
		var requests sync.WaitGroup
		for i, s := range batch {
			requests.Go(func() { outcomes[i] = p.client.send(ctx, s.body) })
		}
		requests.Wait()
		down := true
		for i, o := range slices.Backward(outcomes) {
			if p.settle(batch[i], o); o.retry {
				r.outcome, held[batch[i].key] = o, true
			}
			r.progressed, down = r.progressed || o.err == nil, down && o.retry && !o.throttled
		}
		if down {
			break
		}
	}
	return r
}

// take removes the oldest profiles of different labels from the queue, but for those that are held.
// Together they are no larger than one may be.
func (p *Pusher) take(held map[string]bool) (batch []*series) {
	p.mu.Lock()
	defer p.mu.Unlock()
	taken, size := map[string]bool{}, 0
	p.queue = slices.DeleteFunc(p.queue, func(s *series) bool {
		if len(batch) == maxParallel || size > p.options.MaxBytes || held[s.key] || taken[s.key] {
			return false
		}
		if size += s.unpacked; size > p.options.MaxBytes {
			return false
		}
		batch, taken[s.key] = append(batch, s), true
		return true
	})
	return batch
}

// settle counts a profile's fate, or puts it back at the head of the queue.
func (p *Pusher) settle(s *series, o outcome) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if o.err != nil {
		p.failures++
	}
	result := rejected
	switch s.attempts++; {
	case o.err == nil:
		result, p.lastSuccess = sent, time.Now()
	case o.retry && s.attempts < p.maxAttempts:
		p.queue = slices.Insert(p.queue, 0, s)
		return
	case o.retry:
		result = gaveUp
	}
	if result != sent && time.Since(p.lastRejection) > time.Minute {
		p.lastRejection = time.Now()
		p.options.Logger.Warn("the server did not take a profile, which is dropped", "url", p.options.URL, "attempts", s.attempts, "error", o.err)
	}
	p.results[result]++
	p.queued -= len(s.body)
}

var (
	profilesDesc = prometheus.NewDesc("allocprof_push_profiles_total", "Profiles that left the queue. All but sent ones are lost.", []string{"result"}, nil)
	failuresDesc = prometheus.NewDesc("allocprof_push_failures_total", "Push requests that failed.", nil, nil)
	queueDesc    = prometheus.NewDesc("allocprof_push_queue_bytes", "Compressed profiles that wait to be pushed.", nil, nil)
	successDesc  = prometheus.NewDesc("allocprof_push_last_success_timestamp_seconds", "When a push last succeeded; 0 if none has.", nil, nil)
)

// Describe implements prometheus.Collector.
func (p *Pusher) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(p, out) }

// Collect implements prometheus.Collector.
func (p *Pusher) Collect(out chan<- prometheus.Metric) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for result, count := range p.results {
		out <- prometheus.MustNewConstMetric(profilesDesc, prometheus.CounterValue, float64(count), result)
	}
	out <- prometheus.MustNewConstMetric(failuresDesc, prometheus.CounterValue, float64(p.failures))
	out <- prometheus.MustNewConstMetric(queueDesc, prometheus.GaugeValue, float64(p.queued))
	out <- prometheus.MustNewConstMetric(successDesc, prometheus.GaugeValue, float64(max(p.lastSuccess.Unix(), 0)))
}
