package holder

import (
	"math"
	"slices"
	"strings"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/base/human"
)

// The labels of a sample whose stack is a path of holders.
const (
	// StackLabel holds an allocation stack, root first and joined by semicolons.
	StackLabel   = "alloc_stack"
	callerLabel  = "alloc_caller"
	contentLabel = "content"
	pathLabel    = "via"
)

// EstimatedComment marks a profile whose every figure comes from samples.
const EstimatedComment = "allocprof: partial=true"

// maxDepth bounds the tree that a file can ask for. No report is that deep.
const maxDepth = 256

// Sample is a part of a group's own blocks, in whole numbers.
type Sample struct {
	Amount
	Labels map[string][]string
}

// Samples gives each site a sample, and what they leave of the group one more.
func (g *Group) Samples() (samples []Sample) {
	// Rounding the running sum keeps the samples' total equal to the group's.
	var sum Amount
	addUpTo := func(next Amount, site Site) {
		sample := Sample{Amount{math.Round(next.Objects) - math.Round(sum.Objects), math.Round(next.Bytes) - math.Round(sum.Bytes)}, map[string][]string{}}
		if sum = next; sample.Amount == (Amount{}) {
			return
		}
		stack := slices.Clone(site.Stack)
		slices.Reverse(stack)
		for name, values := range map[string][]string{
			StackLabel: {strings.Join(stack, ";")}, callerLabel: {site.Caller}, contentLabel: {g.Content}, pathLabel: g.Paths,
		} {
			for _, value := range values {
				if value != "" {
					sample.Labels[name] = append(sample.Labels[name], human.Text(value))
				}
			}
		}
		samples = append(samples, sample)
	}
	for _, site := range g.Sites {
		addUpTo(Amount{min(sum.Objects+site.Objects, g.Own.Objects), min(sum.Bytes+site.Bytes, g.Own.Bytes)}, site)
	}
	addUpTo(g.Own, Site{})
	return samples
}

// SiteOf returns where a sample was allocated, with no Stack if that is not known. For an old
// file, which does not name the caller, own says which of a stack's functions are the user's.
func SiteOf(sample *profile.Sample, own func(stack []string) []string) Site {
	site := Site{Caller: label(sample, callerLabel), Amount: Amount{float64(sample.Value[0]), float64(sample.Value[1])}}
	if stack := label(sample, StackLabel); stack != "" {
		site.Stack = strings.Split(stack, ";")
		slices.Reverse(site.Stack)
		if site.Caller == "" {
			site.Caller = Caller(own(site.Stack), "")
		}
	}
	return site
}

func label(sample *profile.Sample, name string) string {
	return human.Text(strings.Join(sample.Label[name], " "))
}

// Read returns the roots of a profile that was made of Samples. Each of its samples must have two
// values, and each location a line. own is as for SiteOf.
func Read(p *profile.Profile, own func(stack []string) []string) []*Group {
	type place struct {
		holder *Group
		name   string
	}
	top, groups := &Group{}, map[place]*Group{}
	for _, sample := range p.Sample {
		g := top
		for _, location := range slices.Backward(sample.Location[max(len(sample.Location)-maxDepth, 0):]) {
			at := place{g, location.Line[0].Function.Name}
			if groups[at] == nil {
				groups[at] = &Group{Name: human.Text(at.name)}
				g.Holds = append(g.Holds, groups[at])
			}
			g = groups[at]
		}
		site := SiteOf(sample, own)
		g.Own.Add(site.Amount)
		g.Content, g.Paths = label(sample, contentLabel), sample.Label[pathLabel]
		if site.Stack != nil {
			g.Sites = append(g.Sites, site)
		}
	}
	top.Finish()
	return top.Holds
}
