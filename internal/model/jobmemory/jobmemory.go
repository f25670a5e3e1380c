// Package jobmemory bounds the peak of the anonymous memory that a job's processes hold together.
//
// Polling misses short peaks, and processes overlap differently in each run, so no single figure
// can be compared between runs. One run's lower bound can be compared with another's upper bound.
package jobmemory

import "slices"

// sustainedPolls is the number of consecutive polls over which a total must hold.
const sustainedPolls = 3

// maxPeaks limits the peaks of ended processes that are retained. It is the engine's limit on concurrent processes.
const maxPeaks = 16384

// Bounds are in bytes, and leave out what a forked process shares with its parent.
type Bounds struct {
	// Lower is the highest total that was sustained over consecutive polls.
	Lower uint64
	// Upper is the total if the largest processes had peaked together, as many as ever ran at once.
	Upper uint64
}

// Peak is the most anonymous memory that one process held.
type Peak struct {
	Bytes uint64
	// Final is set unless the process may have grown after its last reading.
	Final bool
}

// Job accumulates the readings of a job. The zero value is ready to use.
type Job struct {
	recentTotals [sustainedPolls]uint64
	pollCount    int
	lower        uint64
	// endedPeaks has the final peaks of ended processes, and unknownCount counts the other ended processes.
	endedPeaks     []uint64
	unknownCount   int
	maxConcurrency int
}

// AddPoll records the total of one poll.
func (j *Job) AddPoll(totalBytes uint64) {
	j.recentTotals[j.pollCount%sustainedPolls] = totalBytes
	j.pollCount++
	j.lower = max(j.lower, slices.Min(j.recentTotals[:]))
}

// Interrupt makes the next poll the first of a new series.
func (j *Job) Interrupt() { clear(j.recentTotals[:]) }

// AddExit records a process that ends while concurrency processes run, itself included.
func (j *Job) AddExit(peak Peak, concurrency int) {
	j.maxConcurrency = max(j.maxConcurrency, concurrency)
	if !peak.Final {
		j.unknownCount++
		return
	}
	j.endedPeaks = append(j.endedPeaks, peak.Bytes)
	if len(j.endedPeaks) >= 2*maxPeaks {
		j.endedPeaks = selectLargest(j.endedPeaks, maxPeaks)
	}
}

// GetBounds takes the peaks of the running processes. A peak that is not final counts as largestRSS,
// the peak RSS of the job's largest process.
func (j *Job) GetBounds(running []Peak, largestRSS uint64) Bounds {
	concurrency := max(j.maxConcurrency, len(running))
	peaks := slices.Concat(j.endedPeaks, slices.Repeat([]uint64{largestRSS}, min(j.unknownCount, concurrency)))
	for _, peak := range running {
		if !peak.Final {
			peak.Bytes = largestRSS
		}
		peaks = append(peaks, peak.Bytes)
	}
	var upper uint64
	for _, bytes := range selectLargest(peaks, concurrency) {
		upper += bytes
	}
	return Bounds{Lower: j.lower, Upper: max(upper, j.lower)}
}

// selectLargest sorts values, and returns the count largest.
func selectLargest(values []uint64, count int) []uint64 {
	slices.Sort(values)
	return values[max(len(values)-count, 0):]
}
