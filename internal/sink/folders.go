package sink

import (
	"context"
	"flag"
	"fmt"
	"io"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/process/sudo"
	"github.com/allocprof/allocprof/internal/sink/archive"
)

// folder is an outlet's archive.
type folder struct {
	path  string
	files *archive.Archive
}

func (f *folder) openArchive(s *Set, kind string) (err error) {
	if f.files, err = archive.Open(f.path, archive.Options{Kind: kind, MaxFiles: s.keep, Owner: sudo.Caller()}); err == nil {
		s.closers = append(s.closers, f.files.Close)
	}
	return err
}

// snapshots saves the live blocks at intervals.
type snapshots struct {
	folder
	period time.Duration
}

func (o *snapshots) define(flags *flag.FlagSet) {
	o.period = time.Minute
	flags.StringVar(&o.path, "snapshots", "", "save snapshots for 'allocprof diff' in this `folder`")
	flags.Var(flagvalue.Duration(&o.period), "every", "the `time` between snapshots")
}

func (o *snapshots) open(s *Set) error { return o.openArchive(s, "snapshot") }

func (o *snapshots) start(ctx context.Context, s *Set) {
	save := func() {
		snapshot := s.Profiler.Snapshot(aggregate.SnapshotOptions{Blocks: true, Resident: true})
		write := func(w io.Writer) error { return exporter.WriteBlocks(w, snapshot, s.profileOptions()) }
		if _, err := o.files.Save(snapshot.Time, "", write); err != nil {
			s.Log.Warn(err.Error())
		}
	}
	s.running.Go(func() { every(ctx, o.period, save) })
}

// postmortems saves the last profile of each process that dies.
type postmortems struct{ folder }

func (o *postmortems) define(flags *flag.FlagSet) {
	flags.StringVar(&o.path, "postmortems", "", "save the last profile of each process that crashes or is killed in this `folder`")
}

func (o *postmortems) open(s *Set) error {
	s.Died = func(cause string, last *aggregate.Snapshot) bool {
		info := last.Processes[0].ProcessInfo
		path, err := o.files.Save(last.Time, fmt.Sprintf("%s-%s-%d", cause, info.Comm, info.PID), func(w io.Writer) error {
			return exporter.WriteProfile(w, last, s.profileOptions())
		})
		if err != nil {
			s.Log.Warn(err.Error())
		} else {
			s.Log.Info(fmt.Sprintf("%d (%s) died (%s); its last profile is %s", info.PID, info.Comm, cause, path))
		}
		return err == nil
	}
	return o.openArchive(s, "last")
}

func (o *postmortems) start(context.Context, *Set) {}
