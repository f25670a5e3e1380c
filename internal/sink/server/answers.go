package server

import (
	"bytes"
	"net/http"
	"slices"
	"time"
)

const (
	// maxBuilding limits a queue's answers that are built at once, as each holds a copy of the model.
	maxBuilding = 2
	// maxQueued keeps the three queues and the deltas well below maxConnections, so that there is
	// always a stalled connection to drop.
	maxQueued    = 128
	queueTimeout = 15 * time.Second
	// maxBuffered is how much of an answer is built before any is sent.
	maxBuffered = 32 << 20
	sendStep    = 64 << 10
)

// queue holds a token for each request in it, and for each of those whose answer is being built.
type queue struct{ queued, building chan struct{} }

func newQueue() queue {
	return queue{make(chan struct{}, maxQueued), make(chan struct{}, maxBuilding)}
}

// queued makes a route of a handler that would otherwise hold its data for as long as the client stalls.
func (r *routes) queued(q queue, next http.Handler) handler {
	return func(w http.ResponseWriter, request *http.Request) error {
		return r.answer(w, request, q, func(w http.ResponseWriter) error {
			next.ServeHTTP(w, request)
			return nil
		})
	}
}

// answer builds an answer in memory and only then sends it, so a stalled client keeps nobody waiting.
func (r *routes) answer(w http.ResponseWriter, request *http.Request, q queue, build func(http.ResponseWriter) error) error {
	buffered := &bufferedWriter{ResponseWriter: w, to: connectionOf(request), timeout: r.server.writeTimeout}
	if err := r.inTurn(request, q, func() error { return build(buffered) }); err != nil {
		return err
	}
	buffered.send()
	return nil
}

func (r *routes) inTurn(request *http.Request, q queue, work func() error) error {
	busy := func() error {
		r.refused.Inc()
		return refuse(http.StatusServiceUnavailable, "too many answers are being built: try again later")
	}
	select {
	case q.queued <- struct{}{}:
		defer func() { <-q.queued }()
	default:
		return busy()
	}
	defer connectionOf(request).await()()
	select {
	case q.building <- struct{}{}:
		defer func() { <-q.building }()
		return work()
	case <-request.Context().Done():
		return request.Context().Err()
	case <-time.After(queueTimeout):
		return busy()
	}
}

// bufferedWriter keeps a body until send, or until it reaches maxBuffered.
type bufferedWriter struct {
	http.ResponseWriter
	to      *connection
	timeout time.Duration
	body    bytes.Buffer
	started bool
	// err means that the client is gone, so there is nobody to tell.
	err error
}

func (w *bufferedWriter) Write(p []byte) (int, error) {
	for step := range slices.Chunk(p, sendStep) {
		if w.body.Len()+len(step) > maxBuffered {
			w.send()
		}
		if w.err != nil {
			return 0, w.err
		}
		w.body.Write(step)
	}
	return len(p), nil
}

func (w *bufferedWriter) send() {
	if w.err != nil {
		return
	}
	defer w.to.hold(w.body.Cap())()
	if !w.started {
		w.started = true
		// It fails only on a closed connection, as the writes then do.
		http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(w.timeout))
	}
	// In steps, so that a slow client is seen to make progress.
	for w.body.Len() > 0 && w.err == nil {
		_, w.err = w.ResponseWriter.Write(w.body.Next(sendStep))
	}
	w.to.dropIfLate(w.err) // under HTTP/2 only the stream has timed out
}
