package sink

import (
	"context"
	"flag"
	"fmt"

	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/sink/server"
	"github.com/allocprof/allocprof/internal/ui/web"
)

// listener serves the web page, metrics and profiles over HTTP.
type listener struct {
	options server.Options
	server  *server.Server
}

func (l *listener) define(flags *flag.FlagSet) {
	l.options.MaxStacks = 500
	flags.StringVar(&l.options.Address, "listen", "", "serve the web page, /metrics and /debug/pprof on this `address`")
	flags.StringVar(&l.options.WebConfig, "web-config", "", "an exporter-toolkit `file` for TLS and basic auth")
	flags.Var(flagvalue.Count(&l.options.MaxStacks, 1), "max-stacks", "the `number` of stacks in /metrics; the rest are summed as \"other\"")
}

func (l *listener) open(s *Set) (err error) {
	l.options.Labels, l.options.Logger = s.labels, s.Log
	if l.server, err = server.Listen(l.options); err == nil {
		s.closers = append(s.closers, l.server.Close)
	}
	return err
}

func (l *listener) start(_ context.Context, s *Set) {
	p := s.Profiler
	content := server.Content{Source: p, Names: p, Healthy: p.Healthy, UI: web.Handler(p), Collectors: s.collectors, Version: s.Version}
	l.server.SetReady(true)
	s.Log.Info(fmt.Sprintf("serving the web page and /metrics on %s", l.server.Addr()))
	go func() {
		if err := l.server.Serve(content); err != nil {
			s.fail(err)
		}
	}()
}
