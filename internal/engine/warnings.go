package engine

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/engine/tracker"
)

const (
	// costlyShare is the share of a core above which a hook's cost earns a warning.
	costlyShare = 0.05
	// maxWarnings limits the messages of one kind, which is the first word of their key.
	maxWarnings = 20

	dropProcessTableFull = "process_table_full"
	dropUnseenAllocator  = "unseen_allocator"
	dropError            = "engine_error"
	dropEarlyPage        = "early_page"
)

// reporter is the hook.Reporter of a run.
type reporter struct {
	log     *slog.Logger
	mu      sync.Mutex
	dropped map[string]uint64
	told    map[string][]string
}

func newReporter(log *slog.Logger) *reporter {
	return &reporter{log: log, told: map[string][]string{}, dropped: map[string]uint64{dropProcessTableFull: 0, dropUnseenAllocator: 0, dropError: 0, dropEarlyPage: 0}}
}

func (r *reporter) Drop(reason string, count uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropped[reason] += count
}

func (r *reporter) drops() map[string]uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.dropped)
}

func (r *reporter) isNew(key string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	kind, _, _ := strings.Cut(key, " ")
	if len(r.told[kind]) == maxWarnings || slices.Contains(r.told[kind], key) {
		return false
	}
	r.told[kind] = append(r.told[kind], key)
	return true
}

func (r *reporter) Warn(key, message string, details ...any) {
	if r.isNew(key) {
		r.log.Warn(message, details...)
	}
}

func (r *reporter) Fail(effect string, err error) {
	r.Drop(dropError, 1)
	r.Warn("failed "+effect, effect, "error", err)
}

func (e *Engine) warnOfCost(p *process, cost, elapsed time.Duration) {
	share := float64(cost) / float64(max(elapsed, time.Second))
	if share <= costlyShare || p.Budget() > 0 {
		return
	}
	remedy := "raise -interval or lower -max-rate"
	if p.attachment.traits.PerCall {
		remedy = "-hook inline costs far less, and -budget sets a limit"
	}
	cpuShare := ""
	if ratio := p.cpu.getRecentRatio(time.Now()); ratio > 0 {
		cpuShare = ", or " + human.Percent(ratio) + " of its CPU time"
	}
	e.report.Warn("cost "+p.String(), "the hook costs "+p.String()+" about "+human.Percent(share)+" of a core"+cpuShare+": "+remedy)
}

func (e *Engine) noteWindows(p *process) {
	if e.report.isNew("windows " + p.String()) {
		e.config.Log.Info(fmt.Sprintf("uprobe overhead exceeds -budget %.4g%%: sampling intermittently, with no live heap; use -hook inline", 100*p.Budget()), "process", p)
	}
}

// warnOfSkip tells of a child, or a program after an exec, that is missing from the profile. The first
// reason to skip a named process is its caller's error, and a whole host has too many for anything but a list.
func (e *Engine) warnOfSkip(p *process) {
	if p.SkipReason() != nil && (p.Role() == tracker.Other || p.info.Hook != "") {
		e.tellOfSkip(p)
	}
}

func (e *Engine) tellOfSkip(p *process) {
	if reason := p.SkipReason(); reason != nil && reason != errNoHook && !e.host() {
		effect := "is not profiled"
		if p.paged {
			effect = "has only its pages sampled"
		}
		e.report.Warn("skipped "+p.info.Comm, fmt.Sprintf("%s %s: %v", p, effect, reason))
	}
}

// warnOfSurvivors explains the short profile of a program that put itself in the background.
func (e *Engine) warnOfSurvivors() {
	if e.named == 0 && !e.host() && len(e.processes) > 0 {
		p := e.processes[slices.Min(slices.Collect(maps.Keys(e.processes)))]
		e.config.Log.Warn(fmt.Sprintf("the profile ends here, but %s runs on: keep the program in the foreground, or use -p %d", p, p.info.PID))
	}
}
