package exporter

import (
	"fmt"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

// savedCoverage is in the header, and not in labels, of which scrapers would make series.
type savedCoverage struct {
	coverageKey
	Sampled float64 `json:"sampled_seconds"`
	Elapsed float64 `json:"elapsed_seconds"`
}

// coverageKey names a process as its samples do. Those that it cannot tell apart share one sum.
type coverageKey struct {
	PID     int    `json:"pid,omitempty"`
	Comm    string `json:"comm"`
	Partial bool   `json:"partial,omitempty"`
}

func coverageKeyOf(info aggregate.ProcessInfo) coverageKey {
	return coverageKey{info.PID, labelset.Of(aggregate.ProcessInfo{Comm: info.Comm}, nil)["comm"], info.Partial}
}

func saveCoverage(snapshot *aggregate.Snapshot) (saved []savedCoverage) {
	for _, p := range snapshot.Processes {
		if c := p.Coverage; c.Elapsed > 0 {
			saved = append(saved, savedCoverage{coverageKeyOf(p.ProcessInfo), c.Sampled, c.Elapsed})
		}
	}
	return saved
}

func restoreCoverage(snapshot *aggregate.Snapshot, saved []savedCoverage) {
	sums, sharers := map[coverageKey]aggregate.Coverage{}, map[coverageKey]float64{}
	for _, c := range saved {
		sums[c.coverageKey] = sums[c.coverageKey].Plus(aggregate.Coverage{Sampled: c.Sampled, Elapsed: c.Elapsed})
	}
	for _, p := range snapshot.Processes {
		sharers[coverageKeyOf(p.ProcessInfo)]++
	}
	for i, p := range snapshot.Processes {
		key := coverageKeyOf(p.ProcessInfo)
		snapshot.Processes[i].Coverage = aggregate.Coverage{Sampled: sums[key].Sampled / sharers[key], Elapsed: sums[key].Elapsed / sharers[key]}
	}
}

// coverageComment is for those who open the file with pprof, which prints it.
func coverageComment(c aggregate.Coverage) string {
	return fmt.Sprintf("allocprof: coverage=%s (processes were sampled for %.3f s of %.3f s)", human.Percent(c.Share()), c.Sampled, c.Elapsed)
}
