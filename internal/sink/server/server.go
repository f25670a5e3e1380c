// Package server serves metrics, profiles and service discovery over HTTP. Every route only reads.
package server

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/exporter-toolkit/web"

	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/sink/access"
)

const (
	maxHeaderBytes = 16 << 10
	readTimeout    = 10 * time.Second
	idleTimeout    = 2 * time.Minute
	shutdownGrace  = time.Second
	// The defaults of HTTP/2 let each connection hold megabytes of requests.
	maxStreams, maxFrameBytes, maxReceivedBytes = 16, 16 << 10, 64 << 10
)

// Options is what a Server needs before it binds its port.
type Options struct {
	Address string
	// WebConfig is the path of an exporter-toolkit file for TLS and basic auth; it may be empty.
	WebConfig string
	// Labels are added to every series and sample.
	Labels map[string]string
	// MaxStacks limits the stacks in /metrics; zero is the default.
	MaxStacks int
	Logger    *slog.Logger
}

// Content is what a Server serves.
type Content struct {
	Source exporter.Source
	Names  exporter.Resolver
	// UI, if set, gets every path that the server does not know.
	UI http.Handler
	// Healthy, if set, says why the profiler is stuck. /-/healthy fails too if it does not return.
	Healthy func() error
	// Collectors are further metrics, such as the pusher's.
	Collectors []prometheus.Collector
	// Version goes into allocprof_build_info.
	Version string
}

// Server is a bound port. Connections wait until Serve.
type Server struct {
	options  Options
	listener *connections
	http     *http.Server
	ready    atomic.Bool
	// writeTimeout is how long a client has to take an answer.
	writeTimeout time.Duration
}

// Listen checks the options and binds the port, so that a mistake shows before any probe is attached.
func Listen(options Options) (*Server, error) {
	if err := labelset.Check(options.Labels); err != nil {
		return nil, err
	}
	if err := checkWebConfig(options.WebConfig); err != nil {
		return nil, fmt.Errorf("load web config %s: %s: see \"TLS and passwords\" in docs/http.md", options.WebConfig, human.Text(err.Error()))
	}
	listener, err := listen(options.Address)
	if err != nil {
		return nil, listenError(options.Address, err)
	}
	if options.Logger == nil {
		options.Logger = slog.Default()
	}
	server := &http.Server{
		ReadTimeout: readTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes, ConnContext: withConnection,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: maxFrameBytes, MaxReceiveBufferPerConnection: maxReceivedBytes,
		},
		ErrorLog: log.New(&errorLog{to: options.Logger}, "", 0),
	}
	return &Server{options: options, listener: listener, http: server, writeTimeout: 30 * time.Second}, nil
}

func listenError(address string, err error) error {
	remedy := "give -listen a host and port of this machine, such as localhost:6060"
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		remedy = "stop what listens there, or give -listen another port"
	case errors.Is(err, os.ErrPermission):
		remedy = "give -listen a port above 1023"
	}
	for inner := err; inner != nil; inner = errors.Unwrap(inner) {
		err = inner
	}
	return fmt.Errorf("listen on %s: %w: %s", address, err, remedy)
}

// Addr returns the bound address, with the port that the kernel chose for ":0".
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// SetReady sets what /-/ready answers. A Server starts out not ready.
func (s *Server) SetReady(ready bool) { s.ready.Store(ready) }

// Serve answers requests until Close, and then returns nil.
func (s *Server) Serve(content Content) error {
	collector, err := exporter.NewCollector(content.Source, exporter.MetricsOptions{
		Names: content.Names, MaxStacks: s.options.MaxStacks, Labels: s.options.Labels,
	})
	if err != nil {
		return err
	}
	defer collector.Close()
	routes, err := newRoutes(s, content, collector)
	if err != nil {
		return err
	}
	s.http.Handler, s.http.WriteTimeout = s.restrictAccess(routes), s.writeTimeout
	logger := slog.New(warningsOnly{s.options.Logger.Handler()})
	err = web.Serve(s.listener, s.http, &web.FlagConfig{WebConfigFile: &s.options.WebConfig}, logger)
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return fmt.Errorf("serve on %s: %w", s.Addr(), err)
}

// restrictAccess needs no Host check under a web config: a page that rebinds its domain has neither
// the password nor a certificate for that domain.
func (s *Server) restrictAccess(routes http.Handler) http.Handler {
	switch {
	case s.options.WebConfig != "":
		return requireProtectiveConfig(s.options.WebConfig, s.http.ErrorLog, routes)
	case access.IsLoopback(s.Addr()):
		return access.RequireLocalHost(s.options.Address, routes)
	}
	return routes
}

// Close gives requests a moment to finish, and releases the port. Serve need not have been called.
func (s *Server) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()
	s.http.Shutdown(ctx)
	s.http.Close()
	s.listener.Close()
}

// errorLog passes on what net/http has to say. Any client can fail a TLS handshake or cause a reload
// of the web config, so those get one line a minute. The log.Logger around it serializes calls.
type errorLog struct {
	to              *slog.Logger
	lastLimitedLine time.Time
}

func (l *errorLog) Write(line []byte) (int, error) {
	text := strings.TrimSpace(string(line))
	if strings.HasSuffix(text, net.ErrClosed.Error()) { // we dropped it, and counted that
		return len(line), nil
	}
	if strings.Contains(text, "TLS handshake error") || strings.HasPrefix(text, reloadFailure) {
		if time.Since(l.lastLimitedLine) < time.Minute {
			return len(line), nil
		}
		l.lastLimitedLine = time.Now()
	}
	l.to.Warn(human.Text(text))
	return len(line), nil
}

// warningsOnly keeps the toolkit's greetings out of the terminal.
type warningsOnly struct{ slog.Handler }

func (h warningsOnly) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && h.Handler.Enabled(ctx, level)
}
