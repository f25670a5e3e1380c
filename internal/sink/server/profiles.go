package server

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

const (
	// maxWaiting limits the deltas under way, as each adds work to every sample.
	maxWaiting = 8
	maxSeconds = 300
)

// query holds the parameters of a request for a profile.
type query struct {
	pid, seconds   int
	service        string
	merge, details bool
	fixed          map[string]string
}

func (r *routes) parse(request *http.Request) (query, error) {
	values := request.URL.Query()
	q := query{service: values.Get("service"), fixed: r.server.options.Labels}
	var err error
	if values.Has("pid") {
		if q.pid, err = strconv.Atoi(values.Get("pid")); err != nil || q.pid < 1 {
			return q, refuse(http.StatusBadRequest, "pid=%q: give a process ID", values.Get("pid"))
		}
	}
	if values.Has("seconds") {
		if q.seconds, err = strconv.Atoi(values.Get("seconds")); err != nil || q.seconds < 1 || q.seconds > maxSeconds {
			return q, refuse(http.StatusBadRequest, "seconds=%q: give a whole number from 1 to %d", values.Get("seconds"), maxSeconds)
		}
	}
	for name, flag := range map[string]*bool{"merge": &q.merge, "details": &q.details} {
		if *flag, err = strconv.ParseBool(values.Get(name)); err != nil && values.Has(name) {
			return q, refuse(http.StatusBadRequest, "%s=%q: give 1 or 0", name, values.Get(name))
		}
	}
	if q.details && (q.merge || q.seconds > 0) {
		return q, refuse(http.StatusBadRequest, "details=1 is for a whole profile: leave out merge and seconds")
	}
	return q, nil
}

func (q query) keep(info aggregate.ProcessInfo) bool {
	return (q.pid == 0 || info.PID == q.pid) && (q.service == "" || labelset.Of(info, q.fixed).Service() == q.service)
}

// take returns a snapshot of the processes that the query names, of which there must be some.
func (r *routes) take(q query, options aggregate.SnapshotOptions) (*aggregate.Snapshot, error) {
	options.Keep = q.keep
	snapshot := r.Source.Snapshot(options)
	if len(snapshot.Processes) == 0 && (q.pid != 0 || q.service != "") {
		return nil, refuse(http.StatusNotFound, "no such process is profiled: /discovery lists the services, and / the processes")
	}
	return snapshot, nil
}

func (r *routes) profile(w http.ResponseWriter, request *http.Request, name string, shown *model.Measure) error {
	q, err := r.parse(request)
	if err != nil {
		return err
	}
	if noPages := r.Source.Health().NoPages; shown.OfPages && noPages != "" {
		return refuse(http.StatusNotFound, "pages are not sampled: %s", noPages)
	}
	take := func() (*aggregate.Snapshot, error) {
		return r.take(q, aggregate.SnapshotOptions{Resident: shown.OfPages, Lifetimes: q.details, History: q.details && q.pid == 0 && q.service == ""})
	}
	if q.seconds > 0 {
		delta, err := r.delta(w, request, q, shown.OfPages)
		if err != nil {
			return err
		}
		take = func() (*aggregate.Snapshot, error) { return delta, nil }
	}
	return r.send(w, request, name, func(out io.Writer, options exporter.ProfileOptions) error {
		snapshot, err := take()
		if err != nil {
			return err
		}
		if q.merge {
			snapshot.Processes = mergeForScraper(snapshot.Processes)
		}
		if options.Details = q.details; shown.OfPages {
			options.Types = exporter.ResidentTypes
		}
		p, err := exporter.Profile(snapshot, options)
		if err != nil {
			return err
		}
		p.DefaultSampleType = shown.Space
		if q.merge {
			// Pyroscope makes a series of each value of a sample's label.
			for _, sample := range p.Sample {
				delete(sample.Label, "stack_id")
			}
		}
		_, err = pprofile.Write(out, p)
		return err
	})
}

// mergeForScraper serves scrapers that subtract one profile from the next, sample by sample. They
// would take bytes that move, from a PID to a record or from a stack to Expired, for new ones.
func mergeForScraper(processes []aggregate.ProcessSnapshot) []aggregate.ProcessSnapshot {
	processes = model.Merge(processes, false)
	for i := range processes {
		processes[i].Sites = slices.DeleteFunc(processes[i].Sites, func(s aggregate.Site) bool { return s.Stack.Frames[0] == aggregate.Expired })
	}
	return processes
}

// delta waits, and returns what was allocated meanwhile, and by how much live bytes changed.
func (r *routes) delta(w http.ResponseWriter, request *http.Request, q query, pages bool) (*aggregate.Snapshot, error) {
	select {
	case r.waiting <- struct{}{}:
		defer func() { <-r.waiting }()
	default:
		r.refused.Inc()
		return nil, refuse(http.StatusServiceUnavailable, "%d deltas are under way already: try again later", maxWaiting)
	}
	defer connectionOf(request).await()()
	wait := time.Duration(q.seconds) * time.Second
	deadline, controller := time.Now().Add(wait+queueTimeout+r.server.writeTimeout), http.NewResponseController(w)
	if err := errors.Join(controller.SetReadDeadline(deadline), controller.SetWriteDeadline(deadline)); err != nil {
		return nil, err
	}

	var cursor aggregate.Cursor
	defer cursor.Close()
	before, err := r.take(q, aggregate.SnapshotOptions{Since: &cursor, Resident: pages})
	if err != nil {
		return nil, err
	}
	select {
	case <-time.After(wait):
	case <-request.Context().Done():
		return nil, request.Context().Err()
	}
	after := r.Source.Snapshot(aggregate.SnapshotOptions{Since: &cursor, Keep: q.keep, Resident: pages})
	model.Delta(before, after)
	model.Prune(after, append([]*model.Measure{model.Resident}, model.GoMeasures...))
	return after, nil
}

func (r *routes) snapshot(w http.ResponseWriter, request *http.Request) error {
	q, err := r.parse(request)
	if err != nil {
		return err
	}
	if q.seconds > 0 {
		return refuse(http.StatusBadRequest, "a snapshot has no seconds: take two, and compare them with allocprof diff")
	}
	return r.send(w, request, "snapshot", func(out io.Writer, options exporter.ProfileOptions) error {
		snapshot, err := r.take(q, aggregate.SnapshotOptions{Blocks: true, Resident: true})
		if err != nil {
			return err
		}
		return exporter.WriteBlocks(out, snapshot, options)
	})
}

// send answers with a file.
func (r *routes) send(w http.ResponseWriter, request *http.Request, name string, build func(io.Writer, exporter.ProfileOptions) error) error {
	return r.answer(w, request, r.profiles, func(w http.ResponseWriter) error {
		var file bytes.Buffer
		health := r.Source.Health()
		if err := build(&file, exporter.ProfileOptions{Names: r.Names, Labels: r.server.options.Labels, Health: &health}); err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Disposition", `attachment; filename="`+name+`.pb.gz"`)
		w.Header().Set("Content-Length", strconv.Itoa(file.Len()))
		file.WriteTo(w) // w keeps its own error
		return nil
	})
}
