package aggregate

import "time"

// Health is the sampler's report on itself. Counts run from the start and never fall.
type Health struct {
	// Mechanism is how probes attach: "session", "multi" or "perf".
	Mechanism string
	// Hook is the hook that the user asked for, if any. A process may have another.
	Hook string
	// Calls counts the allocator calls that trapped. The inline hook traps only on samples.
	Calls uint64
	// Samples counts recorded allocations; Thinned, those among them that stand for others that
	// a burst or -max-rate left out; Truncated, those whose stack could not be finished.
	Samples, Thinned, Truncated uint64
	// PageSamples, PagesThinned and PagesTruncated are the same for pages. PagesUnchecked counts those whose
	// process exited before they were seen to be resident; they count as if they were.
	PageSamples, PagesThinned, PagesTruncated, PagesUnchecked uint64
	// NoPages is the reason that no process's pages are sampled, or empty if they are.
	NoPages string
	// Bytes is the sum of the samples' weights, so Bytes/Samples is the interval achieved.
	Bytes float64
	// Drops counts what was lost, by reason. Every known reason is present, zero or not.
	Drops map[string]uint64
	// Tables gives the use of each bounded table, by name.
	Tables map[string]TableUse
	// FoldedProcesses counts the ended processes that were summed up with others, and ExpiredSites
	// the sites whose bytes moved to the Expired stack. Both lose detail, not bytes.
	FoldedProcesses, ExpiredSites uint64
	// Gaps counts the times that a process ran before its probes were live; GapTime is their sum.
	Gaps    uint64
	GapTime time.Duration
	// Cost is the estimated CPU time that hooks have cost all targets.
	Cost time.Duration
	// MeteredCost is the part of Cost that arose during MeteredCPU of the targets' own CPU time.
	MeteredCost, MeteredCPU time.Duration
	// Exits counts the profiled processes whose exit status is known, by its kind.
	Exits map[ExitKind]uint64
	// PeakRSS is the kernel's peak RSS of the largest process, or 0 if it is unknown, as on a whole host.
	PeakRSS uint64
	// PeakRSSByComm has the same for the processes of each name.
	PeakRSSByComm map[string]PeakRSS
	// JobPeakLower and JobPeakUpper bound the peak of the anonymous memory that all processes held together.
	JobPeakLower, JobPeakUpper uint64
	// PeakRingBytes is the most that the inline hook's ring has added to a process's RSS.
	PeakRingBytes uint64
	// Unbudgeted is set if nothing limits that cost.
	Unbudgeted bool
	// Postmortems counts the last profiles kept of processes that died, by cause.
	Postmortems map[string]uint64
	// Targets lists the processes that are alive and known, profiled or not.
	Targets []Target
}

// CPURatio returns the cost as a share of the targets' own CPU time, or 0 if that is unknown.
func (h *Health) CPURatio() float64 { return getCPURatio(h.MeteredCost, h.MeteredCPU) }

// PeakRSS is the highest VmHWM that was read from some processes.
type PeakRSS struct {
	Bytes uint64 `json:"bytes"`
	// Final is set unless one of them may have grown after its last reading.
	Final bool `json:"final,omitzero"`
}

// TableUse is how full a bounded table is.
type TableUse struct{ Used, Limit uint64 }

// Target is the state of one process's hook.
type Target struct {
	ProcessInfo
	// Skipped is the reason that the process is not profiled, or empty if it is.
	Skipped string
	// PagesOnly is the reason that its pages are sampled and its allocator is not, if it is so.
	PagesOnly string
	// Cost is the estimated share of one core that the hook took over the last 10 s.
	Cost float64
	// CPURatio is the same as a share of the process's own CPU time, or 0 if that is unknown.
	CPURatio float64
	// Coverage is the share of time, since the process was found, that its hook was live.
	Coverage float64
}
