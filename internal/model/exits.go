package model

import (
	"fmt"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
)

// useOwnPeak turns the part of one PID to the moment at which it held the most. After an exec that is
// the peak of one of its programs.
func (p *Profile) useOwnPeak() {
	if !p.Filtered {
		return
	}
	peaks, highest := map[*Process]float64{}, p.Processes[0]
	for i := range p.Rows {
		peaks[p.Rows[i].Process] += p.Rows[i].OwnPeak.Bytes
	}
	for _, process := range p.Processes {
		if peaks[process] > peaks[highest] {
			highest = process
		}
	}
	if highest.PeakTime.IsZero() || highest.Count > 0 { // an older file, or a sum of processes
		return
	}
	p.PeakTime = highest.PeakTime
	for i := range p.Rows {
		row := &p.Rows[i]
		if row.Peak = (aggregate.Estimate{}); row.Process == highest {
			row.Peak = row.OwnPeak
		}
	}
}

// LeftAtExit is the part of the live bytes that processes held when they exited.
type LeftAtExit struct {
	aggregate.Estimate
	Processes int
	// Running is the rest.
	Running aggregate.Estimate
}

// RanInTurn returns nil unless the live bytes are more than were ever live at once, which happens
// when they sum what processes left that ran one after another.
func (p *Profile) RanInTurn() *LeftAtExit {
	if !p.LiveAtExit || !slices.Contains(p.Measures, Peak) {
		return nil
	}
	var left LeftAtExit
	peak, counted := 0.0, map[*Process]bool{}
	for i := range p.Rows {
		row := &p.Rows[i]
		if peak += row.Peak.Bytes; !row.Process.Exited {
			left.Running = left.Running.Plus(row.Live)
		} else if left.Estimate = left.Plus(row.Live); row.Live.Bytes > 0 && !counted[row.Process] {
			counted[row.Process], left.Processes = true, left.Processes+max(row.Process.Count, 1)
		}
	}
	// Each row of a file is rounded to a byte.
	if left.Processes == 0 || left.Bytes+left.Running.Bytes <= peak+float64(len(p.Rows)) {
		return nil
	}
	return &left
}

// Label takes the place of "Live".
func (l *LeftAtExit) Label() string {
	if l.Running.Bytes > 0 {
		return "Live or left"
	}
	return "Left at exit"
}

// Note says why the sum is above the peak.
func (l *LeftAtExit) Note() string {
	who := human.Count(float64(l.Processes)) + " processes held"
	if l.Processes == 1 {
		who = "One process held"
	}
	return fmt.Sprintf("%s %s at exit, and %s is live. The sum was never live at once.", who, human.Bytes(l.Bytes), human.Bytes(l.Running.Bytes))
}

// RunningSet has the PIDs of the processes that had not exited.
func (p *Profile) RunningSet() map[int]bool {
	running := map[int]bool{}
	for _, pid := range p.RunningPIDs {
		running[pid] = true
	}
	for _, process := range p.Processes {
		if p.RunningPIDs == nil && !process.Exited {
			running[process.PID] = true
		}
	}
	return running
}

// KnownCost is the share of a core that hooks have taken lately or, after an exit and in a file, on average.
func (p *Process) KnownCost() (share float64, known bool) {
	if p.Watched {
		return p.Cost, true
	}
	return p.MeanCost, p.MeanCost > 0
}

// KnownCPURatio is KnownCost as a share of the process's own CPU time, or 0 if that is unknown.
func (p *Process) KnownCPURatio() float64 {
	if p.Watched {
		return p.CPURatio
	}
	return p.MeanCPURatio
}
