package server

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
)

const (
	maxConnections = 512
	// maxHeldBytes limits the answers that are built and not yet sent.
	maxHeldBytes = 64 << 20
	// maxUnsentBytes limits what the kernel queues for one client, which would grow to megabytes.
	maxUnsentBytes = 64 << 10
)

// Why a connection was dropped.
const (
	tooManyConnections = "connections"
	tooManyBytes       = "held_bytes"
	tooSlow            = "timeout"
)

// connections is a listener that keeps to its limits by dropping the client that has stalled longest.
// A new client, which may be the health check, thus never waits for an old one.
type connections struct {
	net.Listener
	dropped *prometheus.CounterVec
	// serving has a token for each connection until net/http has done with it, which for a dropped
	// one can be later: a password check does not notice.
	serving chan struct{}
	closed  context.Context
	close   context.CancelFunc

	mu            sync.Mutex
	open          map[*connection]bool
	held, maxHeld int
}

type connection struct {
	net.Conn
	all     *connections
	release func()

	// These are guarded by all.mu.
	progress time.Time // when it was accepted, or last took some bytes
	waiting  int       // its requests that wait for us
	held     int
}

func listen(address string) (*connections, error) {
	config := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) (err error) {
		set := func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsentBytes)
		}
		if failure := socket.Control(set); failure != nil {
			return failure
		}
		return err
	}}
	config.SetMultipathTCP(false) // which lacks that option on older kernels
	listener, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	cs := &connections{
		Listener: listener, serving: make(chan struct{}, 2*maxConnections), open: map[*connection]bool{}, maxHeld: maxHeldBytes,
		dropped: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "allocprof_http_dropped_total", Help: "Connections of stalled clients that were closed.",
		}, []string{"reason"}),
	}
	cs.closed, cs.close = context.WithCancel(context.Background())
	return cs, nil
}

func (cs *connections) Close() error {
	cs.close()
	return cs.Listener.Close()
}

func (cs *connections) Accept() (net.Conn, error) {
	select {
	case cs.serving <- struct{}{}:
	case <-cs.closed.Done():
		return nil, net.ErrClosed
	}
	release := sync.OnceFunc(func() { <-cs.serving })
	conn, err := cs.Listener.Accept()
	if err != nil {
		release()
		return nil, err
	}
	c := &connection{Conn: conn, all: cs, release: release, progress: time.Now()}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.open[c] = true
	if len(cs.open) > maxConnections {
		cs.stalest(func(other *connection) bool { return other.waiting == 0 }).drop(tooManyConnections)
	}
	return c, nil
}

// stalest returns nil if no connection is eligible.
func (cs *connections) stalest(eligible func(*connection) bool) (found *connection) {
	for c := range cs.open {
		if eligible(c) && (found == nil || c.progress.Before(found.progress)) {
			found = c
		}
	}
	return found
}

// drop needs all.mu.
func (c *connection) drop(reason string) {
	c.all.dropped.WithLabelValues(reason).Inc()
	c.forget()
	if tcp, ok := c.Conn.(*net.TCPConn); ok {
		tcp.SetLinger(0) // or the kernel would go on holding what is unsent
	}
	c.Conn.Close()
}

// forget needs all.mu.
func (c *connection) forget() {
	delete(c.all.open, c)
	c.all.held -= c.held
	c.held = 0
}

func (c *connection) Close() error {
	defer c.release()
	c.update(c.forget)
	return c.Conn.Close()
}

// CloseWrite lets net/http deliver an error before it hangs up.
func (c *connection) CloseWrite() error { return c.Conn.(*net.TCPConn).CloseWrite() }

func (c *connection) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if n > 0 {
		c.update(func() { c.progress = time.Now() })
	}
	c.dropIfLate(err)
	return n, err
}

func (c *connection) dropIfLate(writeError error) {
	if errors.Is(writeError, os.ErrDeadlineExceeded) {
		c.update(func() { c.drop(tooSlow) })
	}
}

// update makes a change, unless the connection is closed.
func (c *connection) update(change func()) {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	if c.all.open[c] {
		change()
	}
}

// await keeps a client that is waiting for us from being taken for stalled, until done is called.
func (c *connection) await() (done func()) {
	c.update(func() { c.waiting++ })
	return func() { c.update(func() { c.waiting, c.progress = c.waiting-1, time.Now() }) }
}

// hold makes room for an answer of size bytes, until done is called.
func (c *connection) hold(size int) (done func()) {
	cs := c.all
	c.update(func() {
		// Under HTTP/2 the connection may hold other answers, and so be the one to go.
		for cs.held > 0 && cs.held+size > cs.maxHeld {
			cs.stalest(func(other *connection) bool { return other.held > 0 }).drop(tooManyBytes)
		}
		if cs.open[c] {
			c.held, cs.held = c.held+size, cs.held+size
		}
	})
	return func() { c.update(func() { c.held, cs.held = c.held-size, cs.held-size }) }
}

type connectionKey struct{}

func withConnection(ctx context.Context, conn net.Conn) context.Context {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return context.WithValue(ctx, connectionKey{}, conn)
}

func connectionOf(request *http.Request) *connection {
	return request.Context().Value(connectionKey{}).(*connection)
}
