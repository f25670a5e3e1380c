// Package report opens saved profiles, and writes a profile as text for people and scripts.
package report

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

const maxComments = 20

// forPrograms matches the comments that are not meant for people.
var forPrograms = regexp.MustCompile(`^(#|allocprof format |allocprof: \w+=)`)

// Open reads saved profiles, snapshots, diffs and retainer files. Each is named by as much of the end of
// its path as tells it from the others.
func Open(paths ...string) ([]*model.Profile, error) {
	var reports []*model.Profile
	for _, path := range paths {
		saved, err := exporter.ReadFile(path)
		if err != nil {
			return nil, err
		}
		reports = append(reports, FromSaved(shortName(path, paths), saved))
	}
	return reports, nil
}

func shortName(path string, paths []string) string {
	parts := strings.Split(filepath.Clean(path), "/")
	for first := len(parts) - 1; first > 0; first-- {
		name := strings.Join(parts[first:], "/")
		if !slices.ContainsFunc(paths, func(other string) bool {
			return other != path && strings.HasSuffix("/"+filepath.Clean(other), "/"+name)
		}) {
			return name
		}
	}
	return path
}

// FromSaved returns the profile in a file of some name.
func FromSaved(name string, saved *exporter.Saved) *model.Profile {
	r := model.FromSnapshot(saved.Snapshot, saved.Names)
	r.File, r.Kind, r.Health, r.RunningPIDs = human.Text(name), model.Kind(saved.Kind), saved.Health, saved.Running
	for _, comment := range saved.Profile.Comments {
		if !forPrograms.MatchString(comment) && len(r.Comments) < maxComments {
			r.Comments = append(r.Comments, human.Text(strings.TrimPrefix(comment, "allocprof: ")))
		}
	}
	switch {
	case isRetainers(saved.Profile):
		r.Kind, r.Measures = model.KindRetainers, []*model.Measure{model.Retained}
		fillRetainers(r, saved.Profile)
	case saved.Kind == exporter.KindDiff:
		r.Measures, r.Compared = model.DiffMeasures, pprofile.ComparedOf(saved.Profile)
		if r.Compared != nil {
			r.Measures = append([]*model.Measure{model.Changed}, r.Measures...)
		}
		for i, change := range saved.Changes {
			r.Rows[i].Changed, r.Rows[i].Added, r.Rows[i].Freed, r.Rows[i].Kept = saved.Net[i], change.Added, change.Freed, change.Kept
		}
	default:
		r.Measures = r.Offer(Measures(saved))
		if saved.Kind == exporter.KindProfile && !saved.Detailed && r.Interval > 1 {
			r.Comments = append(r.Comments, "The file has no variances, so intervals are worked out from mean block sizes")
		}
	}
	return r
}

// Measures returns those that a saved profile or snapshot has.
func Measures(saved *exporter.Saved) []*model.Measure {
	has := func(m *model.Measure) bool {
		return slices.ContainsFunc(saved.Profile.SampleType, func(t *profile.ValueType) bool { return t.Type == m.Space })
	}
	_, pages := model.Split(saved.Snapshot)
	return slices.DeleteFunc(slices.Clone(model.HeapMeasures), func(m *model.Measure) bool {
		if m.OfPages {
			return len(pages.Processes) == 0 && slices.ContainsFunc(model.GoMeasures, has)
		}
		assumed := saved.Detailed && m.Variance == ""
		return !has(m) && !(assumed && slices.ContainsFunc(model.GoMeasures, has))
	})
}
