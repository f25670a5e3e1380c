// Package sink sends a run's results out: to its outlets while it runs, and to a file and the summary at its end.
//
// To add an outlet, implement outlet in a new file, and list it in New.
package sink

import (
	"context"
	"errors"
	"flag"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/process/labels"
	"github.com/allocprof/allocprof/internal/sink/output"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/symbolize"
)

// outlet is somewhere that results go while a run lasts. Unless its flag is given, only define is called.
type outlet interface {
	// define defines its flags.
	define(flags *flag.FlagSet)
	// open comes before any probe, so that a mistake costs the target nothing. There is no Profiler yet.
	// It adds what it opens to s.closers.
	open(s *Set) error
	// start must not block. ctx ends once the profile is frozen, and the run then waits for s.running.
	start(ctx context.Context, s *Set)
}

type entry struct {
	outlet
	// Any of flags turns the outlet on. Its other flags have no effect without one.
	flags []string
	// remote means that a run with this outlet writes no file unless -o is given.
	remote bool
}

// New lists the outlets.
func New() *Set {
	return &Set{keep: 100, failure: make(chan error, 1), outlets: []entry{
		{outlet: new(listener), flags: []string{"listen"}, remote: true},
		{outlet: new(pusher), flags: []string{"push", "otlp"}, remote: true},
		{outlet: new(snapshots), flags: []string{"snapshots"}},
		{outlet: new(postmortems), flags: []string{"postmortems"}},
	}}
}

// Profiler is what the outlets read.
type Profiler interface {
	exporter.Source
	exporter.Resolver
	Healthy() error
	Sync()
	Symbols() *symbolize.Symbolizer
	WriteProfile(w io.Writer, labels map[string]string) error
}

// Set is all the destinations of one run.
type Set struct {
	// Output is the value of -o, and File that file once it is open.
	Output string
	File   *output.File

	// View says what the summary shows.
	View report.Options

	Log      *slog.Logger
	Version  string
	Profiler Profiler
	// Subject names what is profiled, for a file's name.
	Subject string
	// StdoutTaken means that a command prints there.
	StdoutTaken bool
	// Debuginfod means that debug files may still be downloading at the end.
	Debuginfod bool
	// Died is set by Open if an outlet wants the last snapshot of a process that dies.
	Died func(cause string, last *aggregate.Snapshot) bool

	outlets    []entry
	flags      *flag.FlagSet
	labels     labels.Fixed
	keep       int
	collectors []prometheus.Collector // the outlets' own metrics
	closers    []func()
	running    sync.WaitGroup
	cancel     func()
	abort      func()
	failure    chan error
}

// Define defines the flags. It adds to needs, for each that depends on others, their names.
func (s *Set) Define(flags *flag.FlagSet, needs map[string][]string) {
	flags.StringVar(&s.Output, "o", "", "write a gzipped pprof to this `file` at the end (default a new name, unless -listen, -push or -otlp is given)")
	s.View.Define(flags)
	flags.Var(&s.labels, "label", "add `name=value` to every series and sample; may repeat")
	flags.Var(flagvalue.Count(&s.keep, 1), "keep", "the `number` of snapshots, and of last profiles, to keep")
	for _, e := range s.outlets {
		var own flag.FlagSet
		e.define(&own)
		own.VisitAll(func(f *flag.Flag) {
			flags.Var(f.Value, f.Name, f.Usage)
			needs[f.Name] = e.flags
		})
	}
	s.flags = flags
}

// Open checks the file, and opens the outlets whose flags were given.
func (s *Set) Open() error {
	s.outlets = slices.DeleteFunc(s.outlets, func(e entry) bool {
		return !slices.ContainsFunc(e.flags, func(name string) bool { return s.flags.Lookup(name).Value.String() != "" })
	})
	err := s.OpenFile()
	if s.writesUnnamedFile() {
		_, err = output.Create(s.freshName())
	}
	for _, e := range s.outlets {
		if err == nil {
			err = e.open(s)
		}
	}
	return err
}

// Start runs the outlets until Finish. If one fails for good, it calls abort.
func (s *Set) Start(abort func()) {
	ctx, cancel := context.WithCancel(context.Background())
	s.cancel, s.abort = cancel, abort
	for _, e := range s.outlets {
		e.start(ctx, s)
	}
	s.running.Go(func() { s.feedWatchdog(ctx) })
}

// fail ends the run. Finish returns the first such error.
func (s *Set) fail(err error) {
	select {
	case s.failure <- err:
	default:
	}
	s.abort()
}

// Finish writes the results, and waits for the outlets' last writes. The profiler must have stopped.
func (s *Set) Finish(summary bool) error {
	s.cancel()
	err := s.writeResults(summary)
	s.running.Wait()
	select {
	case failure := <-s.failure:
		return errors.Join(err, failure)
	default:
		return err
	}
}

// Close releases what Open opened.
func (s *Set) Close() {
	for _, release := range s.closers {
		release()
	}
}

// every runs work at that period until ctx ends.
func every(ctx context.Context, period time.Duration, work func()) {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			work()
		case <-ctx.Done():
			return
		}
	}
}
