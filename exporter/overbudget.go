package exporter

import (
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
)

// savedOverBudget records that a running process's live heap is missing or incomplete. A snapshot
// file needs it in the header, because such a process may have no block sample to carry a label.
type savedOverBudget struct {
	PID       int       `json:"pid"`
	Comm      string    `json:"comm"`
	Hook      string    `json:"hook,omitempty"`
	Partial   bool      `json:"partial,omitempty"`
	LiveSince time.Time `json:"live_since,omitzero"`
}

func saveOverBudget(snapshot *aggregate.Snapshot) (saved []savedOverBudget) {
	for _, p := range snapshot.Processes {
		if !p.Exited && (p.Partial || !p.LiveSince.IsZero()) {
			saved = append(saved, savedOverBudget{p.PID, human.Text(p.Comm), p.Hook, p.Partial, p.LiveSince.UTC()})
		}
	}
	return saved
}

// restoreOverBudget applies saved to the processes of snapshot, and adds those that have no samples.
func restoreOverBudget(snapshot *aggregate.Snapshot, saved []savedOverBudget) {
	indexByPID := map[int]int{}
	for i, p := range snapshot.Processes {
		indexByPID[p.PID] = i
	}
	for _, state := range saved {
		index, found := indexByPID[state.PID]
		if !found {
			index = len(snapshot.Processes)
			info := aggregate.ProcessInfo{PID: state.PID, Comm: state.Comm}
			snapshot.Processes = append(snapshot.Processes, aggregate.ProcessSnapshot{ProcessInfo: info})
		}
		p := &snapshot.Processes[index]
		p.Hook, p.Partial, p.LiveSince = state.Hook, state.Partial, state.LiveSince
	}
}
