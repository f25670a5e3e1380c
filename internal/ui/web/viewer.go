package web

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
)

// viewer answers the page's questions about a run, or about some files.
type viewer struct {
	source model.Source
	// taking lets one profile be taken at a time, however many ask: each costs the profiler memory and a pause.
	taking sync.Mutex

	files []*model.Profile
	// heaps has the files that make one timeline, the oldest first. It is nil unless there are several.
	heaps []*model.Profile
}

// scope is what the reader has chosen. It applies to everything on the page.
type scope struct {
	file, pid, thread string
	byThread          bool
}

func newFileViewer(files []*model.Profile) *viewer {
	heaps := slices.DeleteFunc(slices.Clone(files), func(p *model.Profile) bool { return p.Subject() != "heap" || p.Delta })
	if len(heaps) < 2 {
		return &viewer{files: files}
	}
	// Some tools' files have no time, and then the order is the user's.
	if !slices.ContainsFunc(heaps, func(p *model.Profile) bool { return milliseconds(p.Time) == 0 }) {
		slices.SortStableFunc(heaps, func(a, b *model.Profile) int { return a.Time.Compare(b.Time) })
	}
	return &viewer{files: files, heaps: heaps}
}

// opening is the file that the page shows first: the last that has something in it.
func (v *viewer) opening() int {
	for i, p := range slices.Backward(v.files) {
		if slices.ContainsFunc(p.Rows, func(row model.Row) bool { return row.HasStack() }) {
			return i
		}
	}
	return max(len(v.files)-1, 0)
}

// whole returns the run as it is now, or the file of a number.
func (v *viewer) whole(file string, options aggregate.SnapshotOptions) (*model.Profile, error) {
	if v.source != nil {
		v.taking.Lock()
		defer v.taking.Unlock()
		return model.TakeWith(v.source, options), nil
	}
	index, err := strconv.Atoi(cmp.Or(file, strconv.Itoa(v.opening())))
	if err != nil || index < 0 || index >= len(v.files) {
		return nil, fmt.Errorf("no file %q: give a number from 0 to %d", file, len(v.files)-1)
	}
	return v.files[index], nil
}

// narrow returns the part of a profile that is in the scope. If that is nothing, the part is empty and there is an error.
func (s scope) narrow(p *model.Profile) (part *model.Profile, err error) {
	if part = p; s.pid != "" {
		pid, badNumber := strconv.Atoi(s.pid)
		if part, err = p.Only(pid); badNumber != nil {
			err = errors.New("pid must be a number")
		}
		if err != nil {
			return p.Part(func(*model.Process) bool { return false }), err
		}
	}
	if s.thread != "" {
		return part.OnlyThread(s.thread)
	}
	return part, nil
}
