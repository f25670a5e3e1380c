package report

import (
	"io"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/holder"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

// isRetainers reports whether a profile says that it has retainers, and has their shape.
func isRetainers(p *profile.Profile) bool {
	return slices.Contains(p.Comments, pprofile.RetainersComment) && len(p.SampleType) == 2 &&
		!slices.ContainsFunc(p.Location, func(l *profile.Location) bool { return len(l.Line) == 0 }) &&
		!slices.ContainsFunc(p.Sample, func(s *profile.Sample) bool { return len(s.Location) == 0 })
}

// fillRetainers reads the tree of holders, and makes a row of each sample. The reader's sites will
// not do: it takes the label that has a sample's origin for the mark of another process.
func fillRetainers(r *model.Profile, p *profile.Profile) {
	if len(r.Rows) == 0 {
		return
	}
	names := model.NewPathNamer()
	own := func(functions []string) []string {
		stack, _ := names.Stack(functions)
		return model.Stack{Frames: stack.Own()}.Functions()
	}
	r.Holders, r.Estimated = holder.Read(p, own), slices.Contains(p.Comments, holder.EstimatedComment)
	process := &model.Process{}
	process.PID, process.Comm = r.Processes[0].PID, r.Processes[0].Comm
	r.Processes, r.Rows = []*model.Process{process}, make([]model.Row, len(p.Sample))
	for i, sample := range p.Sample {
		var path []string
		for _, location := range sample.Location {
			path = append(path, location.Line[0].Function.Name)
		}
		row, site := &r.Rows[i], holder.SiteOf(sample, own)
		row.Process, row.Live = process, aggregate.Estimate{Objects: site.Objects, Bytes: site.Bytes}
		row.Stack, _ = names.Stack(path)
		row.Origin, row.OriginOwner = site.Stack, site.Owner()
		row.ID = xxhash.Sum64String(strings.Join(path, "\n") + "\n" + strings.Join(sample.Label[holder.StackLabel], ""))
		row.Site.Stack = &aggregate.Stack{ID: row.ID}
	}
}

// writeHolders writes a retainers file as the command that made it wrote its report.
func writeHolders(w io.Writer, r *model.Profile) error {
	_, err := io.WriteString(w, holder.Report(r.Comments, r.Holders, r.Estimated))
	return err
}
