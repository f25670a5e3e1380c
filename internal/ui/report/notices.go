package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
)

// listNotices returns the findings that a reader needs before any figure: which live heaps are
// missing, and which processes were killed.
func listNotices(r *model.Profile) []Finding {
	var notices []Finding
	if text := describeMissingHeaps(r); text != "" {
		notices = append(notices, Finding{"Live heap", text, true})
	}
	return append(notices, listExits(r, true)...)
}

// ListOverBudget returns the processes whose live heap is missing or incomplete because uprobes
// exceeded the budget.
func ListOverBudget(r *model.Profile) []*model.Process {
	return slices.DeleteFunc(slices.Clone(r.Processes), func(p *model.Process) bool {
		return p.Skipped != "" || !p.Partial && (p.LiveSince.IsZero() || !hasUprobes(p))
	})
}

// IsLiveHeapMissing reports whether the budget has left no process with a live heap.
func IsLiveHeapMissing(r *model.Profile) bool {
	return len(ListOverBudget(r)) > 0 && !slices.ContainsFunc(r.Processes, (*model.Process).FollowsBlocks)
}

func describeMissingHeaps(r *model.Profile) string {
	processes := ListOverBudget(r)
	if len(processes) == 0 {
		return ""
	}
	var names, pids []string
	for _, p := range processes {
		names = append(names, p.String())
		if !p.Exited && p.PID != 0 && len(pids) < maxNamed {
			pids = append(pids, strconv.Itoa(p.PID))
		}
	}
	extent := "missing"
	if !slices.ContainsFunc(processes, func(p *model.Process) bool { return p.Partial }) {
		extent = "missing for part of the run"
	}
	text := fmt.Sprintf("The live heap of %s is %s, because uprobes exceeded -budget.", some(names), extent)
	if r.Health != nil && r.Health.Hook == "inline" { // the injection was refused or, on a whole host, not warranted
		return text + " To measure it at a higher cost, add -budget none."
	}
	if len(pids) == 0 {
		pids = []string{"PID"}
	}
	return text + " To measure it, run:\nsudo allocprof -p " + strings.Join(pids, ",") + " -hook inline"
}

// listExits returns one finding for each signal that ended processes or, unless killed is set, for each exit code.
func listExits(r *model.Profile, killed bool) (findings []Finding) {
	var statuses []aggregate.ExitStatus
	names := map[aggregate.ExitStatus][]string{}
	for _, p := range r.Processes {
		if p.ExitStatus.Kind == "" || p.ExitStatus.Kind == aggregate.Execed || p.ExitStatus.IsKilled() != killed {
			continue
		}
		if names[p.ExitStatus] == nil {
			statuses = append(statuses, p.ExitStatus)
		}
		names[p.ExitStatus] = append(names[p.ExitStatus], p.String())
	}
	for _, status := range statuses {
		subject := some(names[status])
		if len(names[status]) > 1 {
			subject += " each"
		}
		findings = append(findings, Finding{"Exit", subject + " " + status.String() + ".", killed})
	}
	return findings[:min(len(findings), maxNamed)]
}
