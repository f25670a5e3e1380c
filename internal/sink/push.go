package sink

import (
	"context"
	"flag"
	"time"

	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/sink/push"
)

// pusher sends profiles to Pyroscope, or over OTLP.
type pusher struct {
	options push.Options
	otlpURL string
	client  *push.Pusher
}

func (p *pusher) define(flags *flag.FlagSet) {
	p.options.Every = 15 * time.Second
	flags.StringVar(&p.options.URL, "push", "", "push profiles to the Pyroscope server at this `URL`")
	flags.StringVar(&p.otlpURL, "otlp", "", "push profiles over OTLP/HTTP to this `URL`, such as http://collector:4318; the -push-* flags apply")
	flags.Var(flagvalue.Duration(&p.options.Every), "push-every", "the `time` between pushes")
	flags.StringVar(&p.options.Username, "push-user", "", "the `name` for the push's basic auth")
	flags.StringVar(&p.options.PasswordFile, "push-password-file", "", "the `file` with that user's password")
	flags.StringVar(&p.options.TokenFile, "push-token-file", "", "the `file` with the push's bearer token")
	flags.StringVar(&p.options.Tenant, "push-tenant", "", "the push's tenant `ID`")
}

func (p *pusher) open(s *Set) (err error) {
	p.options.Labels, p.options.Logger = s.labels, s.Log
	if p.otlpURL != "" {
		p.options.URL, p.options.Protocol = p.otlpURL, push.OTLP{Version: s.Version}
	}
	p.client, err = push.New(p.options)
	s.collectors = append(s.collectors, p.client)
	return err
}

func (p *pusher) start(ctx context.Context, s *Set) {
	s.running.Go(func() {
		if err := p.client.Run(ctx, s.Profiler, s.Profiler); err != nil {
			s.Log.Warn(err.Error())
		}
	})
}
