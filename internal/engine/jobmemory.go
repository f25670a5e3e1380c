package engine

import (
	"math"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model/jobmemory"
	"github.com/allocprof/allocprof/loader"
)

// A poll reads each process's status file, so its period grows with their number.
const minJobPollPeriod, jobPollPeriodPerProcess = 250 * time.Millisecond, 10 * time.Millisecond

// jobShare is one process's part in the anonymous memory of the job.
type jobShare struct {
	// The part of its RssAnon that it shares with its parent lies between these two.
	minInherited, maxInherited uint64
	// peak excludes minInherited, and covers the programs before an exec too.
	peak jobmemory.Peak
	// polledAnon and polledPeakRSS are RssAnon and VmHWM at the last poll.
	polledAnon, polledPeakRSS uint64
	isPolled                  bool
}

// newJobShare is for a forked child. Without BPF its RssAnon at the fork is unknown, and the parent's last reading stands in.
func newJobShare(parent *process, fork *loader.ProcessEvent) jobShare {
	if fork.Paged && !fork.SharesMemory {
		return jobShare{minInherited: fork.Usage.Anon, maxInherited: fork.Usage.Anon}
	}
	return jobShare{minInherited: parent.jobShare.polledAnon, maxInherited: math.MaxUint64}
}

// noteExec drops the state of the earlier address space.
func (s *jobShare) noteExec() { *s = jobShare{peak: jobmemory.Peak{Bytes: s.peak.Bytes}} }

// notePeak records a reading of VmHWM, of which otherBytes are in files and shared memory.
func (s *jobShare) notePeak(peakRSS, otherBytes uint64, final bool) {
	ownBytes := peakRSS - min(peakRSS, otherBytes+s.minInherited)
	s.peak = jobmemory.Peak{Bytes: max(s.peak.Bytes, ownBytes), Final: final}
}

// limitInherited lowers both bounds to a number of bytes that the shared part cannot exceed.
func (s *jobShare) limitInherited(bytes uint64) {
	s.minInherited, s.maxInherited = min(s.minInherited, bytes), min(s.maxInherited, bytes)
}

// pollJobIfDue sums the anonymous memory of the processes, and returns the time of the next poll,
// or zero if none is needed. VmHWM covers a job of one process.
func (e *Engine) pollJobIfDue(now time.Time) time.Time {
	if e.host() || e.closing || len(e.processes) < 2 {
		e.totals.job.Interrupt()
		return time.Time{}
	}
	if now.Before(e.upkeep.nextJobPoll) {
		return e.upkeep.nextJobPoll
	}
	var polled []*process
	for _, p := range e.processes {
		if !p.isMeasured() {
			continue
		}
		usage, peakRSS, err := p.handle.UsageAndPeak()
		if err != nil {
			continue // it is exiting
		}
		share := &p.jobShare
		// maxInherited ignores a dip, which one run may observe and another miss.
		share.minInherited = min(share.minInherited, usage.Anon)
		share.notePeak(peakRSS, usage.File+usage.Shared, peakRSS == share.polledPeakRSS)
		share.polledAnon, share.polledPeakRSS = usage.Anon, peakRSS
		e.totals.peakRSS = max(e.totals.peakRSS, peakRSS)
		polled = append(polled, p)
	}
	var totalBytes uint64
	for _, p := range polled {
		// The siblings may still share what the parent has freed, so only the first poll consults it.
		parent := e.processes[p.parentPID]
		if parent != nil && parent.jobShare.polledAnon > 0 && !p.jobShare.isPolled {
			p.jobShare.limitInherited(parent.jobShare.polledAnon)
		}
		p.jobShare.isPolled = true
		totalBytes += p.jobShare.polledAnon - min(p.jobShare.polledAnon, p.jobShare.maxInherited)
	}
	e.totals.job.AddPoll(totalBytes)
	e.upkeep.nextJobPoll = now.Add(max(minJobPollPeriod, time.Duration(len(e.processes))*jobPollPeriodPerProcess))
	return e.upkeep.nextJobPoll
}

// storeJobBounds adds the bounds on the job's memory to health.
func (e *Engine) storeJobBounds(health *aggregate.Health) {
	if e.host() {
		return
	}
	var running []jobmemory.Peak
	for _, p := range e.processes {
		running = append(running, p.jobShare.peak)
	}
	bounds := e.totals.job.GetBounds(running, e.totals.peakRSS)
	health.JobPeakLower, health.JobPeakUpper = bounds.Lower, bounds.Upper
}
