package retainers

import (
	"fmt"
	"io"
	"maps"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

// WriteProfile writes a gzipped pprof whose stacks are the paths of holders.
func (r *Result) WriteProfile(w io.Writer) error {
	b, names := pprofile.NewBuilder(&aggregate.Snapshot{Time: r.Time}, model.Retained), model.NewPathNamer()
	var add func(g *Group, holders []string)
	add = func(g *Group, holders []string) {
		path := append([]string{g.Name}, holders...)
		_, stack := names.Stack(path)
		for _, part := range g.Samples() {
			site := aggregate.Site{Stack: stack, Live: aggregate.Estimate{Objects: part.Objects, Bytes: part.Bytes}}
			sample := b.Add(names.Namer, &model.Row{Site: site})
			pprofile.Label(sample, r.PID, labelset.Set{"comm": human.Text(r.Comm)})
			maps.Copy(sample.Label, part.Labels)
		}
		for _, held := range g.Holds {
			add(held, path)
		}
	}
	for _, root := range r.Roots {
		add(root, nil)
	}
	p, err := b.Profile(r.comments()...)
	if err == nil {
		_, err = pprofile.Write(w, p)
	}
	return err
}

func (r *Result) comments() []string {
	comments := []string{
		pprofile.RetainersComment,
		fmt.Sprintf("allocprof: partial=%v", r.Partial),
	}
	// A core does not say what was resident.
	if r.Core != "" {
		return append(comments, r.summary()...)
	}
	comments = append(comments, fmt.Sprintf("allocprof: pause=%v", r.Pause), fmt.Sprintf("allocprof: rss=%d", r.RSS))
	if !r.Partial {
		comments = append(comments,
			fmt.Sprintf("allocprof: rss_live=%d", r.HeapRSS().Live),
			fmt.Sprintf("allocprof: rss_free=%d", r.HeapRSS().Free),
			fmt.Sprintf("allocprof: rss_overhead=%d", r.HeapRSS().Overhead),
			fmt.Sprintf("allocprof: rss_other=%d", r.otherRSS()))
	}
	return append(comments, r.summary()...)
}
