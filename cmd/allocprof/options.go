package main

import (
	"flag"
	"slices"
	"strings"
	"time"

	"github.com/allocprof/allocprof"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/process/filter"
	"github.com/allocprof/allocprof/internal/process/pidlist"
	"github.com/allocprof/allocprof/internal/sink"
	"github.com/allocprof/allocprof/internal/sink/output"
	"github.com/allocprof/allocprof/loader"
)

const profileUsage = `
allocprof shows why a program's RSS grows, and which stacks allocate and hold its memory.

Usage:
  allocprof -p PID [flags]              a running process, and the children it starts
  allocprof [flags] -- COMMAND ARGS     start a program, and profile it from its first allocation
  allocprof -all [flags]                every process on this host
  allocprof check [-p PID]              what works here, and the remedy for what does not
  allocprof diff A B                    what changed between two snapshots
  allocprof retainers -p PID            what keeps the heap alive
  allocprof view FILE...                saved profiles, in a browser

Examples:
  sudo allocprof -p nginx                              watch it live; q stops
  sudo allocprof -p 4312 -hook inline -d 5m -o heap.pb.gz   a busy process, at low cost
  sudo allocprof -- python3 job.py
  sudo allocprof -all -listen localhost:9484           for Prometheus and a browser`

// options holds the flags of a profiling run.
type options struct {
	processes pidlist.List
	command   []string
	config    allocprof.Options
	duration  time.Duration
	resident  bool

	sinks     *sink.Set
	retainers bool

	plain       bool
	logFormat   string
	showVersion bool
}

func defaultOptions() *options {
	return &options{
		config: allocprof.Options{Interval: allocprof.DefaultInterval, MaxRate: allocprof.DefaultMaxRate, Hook: allocprof.Auto, HostRoot: "/"},
		sinks:  sink.New(), logFormat: "text", resident: true,
	}
}

// defineSampling defines the flags that say how to sample, which subcommands share.
func (o *options) defineSampling(flags *flag.FlagSet) {
	config := &o.config
	flags.Var(flagvalue.Size(&config.Interval), "interval", "mean `size` between samples; 1 records every allocation")
	flags.Var(flagvalue.Count(&config.MaxRate, 0), "max-rate", "`samples` a second from one process above which they are thinned; 0 for no limit")
	flags.Var(flagvalue.Choice(&config.Hook, allocprof.Auto, allocprof.Uprobe, allocprof.Inline, allocprof.None), "hook", "the `kind` of hook: auto, uprobe, inline, or none for pages alone; only inline ever injects code into a process that runs already")
	flags.BoolVar(&o.resident, "resident", true, "sample the pages that become resident, for the account of RSS")
	flags.Var(flagvalue.Choice(&config.Mechanism, loader.Session, loader.Multi, loader.Perf), "mechanism", "the `way` to attach uprobes: session, multi or perf (default the best that the kernel has)")
	flags.Func("allocator", "the `functions` of an allocator that allocprof does not know: 'malloc=pool_get,free=pool_put'", func(text string) error {
		config.Allocators = append(config.Allocators, text)
		_, err := allocator.ParseFunctions(text)
		return err
	})
}

// define defines the flags of a run. needs gives, for a flag, those of which it needs one.
func (o *options) define(flags *flag.FlagSet) (needs map[string][]string) {
	config := &o.config
	o.defineSampling(flags)
	flags.Var(&o.processes, "p", "the `processes` to profile: PIDs or names, with commas between")
	flags.BoolVar(&config.All, "all", false, "profile every process")
	flags.Func("include", "with -all, only processes that match a `rule`: name=GLOB, exe=GLOB or cgroup=GLOB; may repeat", addRules(&config.Include))
	flags.Func("exclude", "with -all, no process that matches this `rule`; may repeat", addRules(&config.Exclude))
	flags.Var(flagvalue.CPUShare(&config.Budget), "budget", "the most CPU that hooks may cost a process over any 10 s, as a `share` of a core; 0 or none is no limit "+
		"(default 2% with -all; 5% with -p, unless -hook uprobe or -allocator is given; none for a command)")
	flags.Var(flagvalue.Duration(&o.duration), "d", "stop after this `time`")
	flags.StringVar(&config.HostRoot, "host-root", config.HostRoot, "the `folder` under which the kubelet's var/log is")

	flags.BoolVar(&o.retainers, "retainers", false, "at the end, also show what holds the live blocks")

	flags.BoolVar(&o.plain, "plain", false, "in a terminal, show a status line in place of the live view")
	flags.Var(flagvalue.Choice(&o.logFormat, "text", "json"), "log-format", "the `format` of messages: text or json")
	flags.BoolVar(&o.showVersion, "version", false, "print the version")

	needs = map[string][]string{"include": {"all"}, "exclude": {"all"}}
	o.sinks.Define(flags, needs)
	return needs
}

func parseOptions(args []string) (*options, error) {
	o, flags := defaultOptions(), newFlags("allocprof", profileUsage)
	needs := o.define(flags)
	if end := slices.Index(args, "--"); end >= 0 {
		args, o.command = args[:end], args[end+1:]
	}
	stray, err := parseFlags(flags, args)
	if err != nil || o.showVersion {
		return o, err
	}
	if len(stray) > 0 {
		return nil, usagef("unexpected %q: put -p before a PID, or -- before a command (see `allocprof -h`)", stray[0])
	}
	given := map[string]bool{}
	flags.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name := range given {
		if needed := needs[name]; needed != nil && !slices.ContainsFunc(needed, func(n string) bool { return given[n] }) {
			return nil, usagef("-%s has no effect without -%s: add that, or leave it out", name, strings.Join(needed, " or -"))
		}
	}
	all, ways := o.config.All, 0
	for _, chosen := range []bool{all, len(o.processes) > 0, len(o.command) > 0} {
		if chosen {
			ways++
		}
	}
	switch {
	case ways != 1:
		return nil, usagef("say what to profile, in one way: -p PID, -all, or -- COMMAND (see `allocprof -h`)")
	case given["push"] && given["otlp"]:
		return nil, usagef("-push and -otlp share their credentials and metrics: give one; a Collector can forward to both")
	case given["keep"] && !given["snapshots"] && !given["postmortems"]:
		return nil, usagef("-keep has no effect without -snapshots or -postmortems: add one, or leave it out")
	case len(o.command) > 0 && output.SharedWithCommand(o.sinks.Output):
		return nil, usagef("-o %s is also where the command prints, which would corrupt the profile: give -o a file of its own", o.sinks.Output)
	case o.config.Hook == allocprof.None && !o.resident:
		return nil, usagef("-hook none with -resident=false samples nothing: leave one out")
	case all && o.retainers:
		return nil, usagef("-retainers pauses the process, so it needs -p or a command, not -all")
	case given["budget"] && o.config.Budget == 0:
		o.config.Budget = allocprof.Unlimited
	}
	return o, nil
}

func addRules(rules *[]string) func(string) error {
	return func(text string) error {
		*rules = append(*rules, text)
		return new(filter.Rules).Set(text)
	}
}
