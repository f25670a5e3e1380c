package engine

import "github.com/allocprof/allocprof/aggregate"

// maxPeakRSSNames limits the process names whose peak RSS is kept apart.
const maxPeakRSSNames = 1024

// notePeakRSS records a reading of VmHWM. One that is not from the exit counts as final once it stops rising.
func (e *Engine) notePeakRSS(p *process, bytes uint64, atExit bool) {
	if e.host() {
		return
	}
	p.peakRSS = aggregate.PeakRSS{Bytes: max(p.peakRSS.Bytes, bytes), Final: atExit || bytes == p.peakRSS.Bytes}
	e.totals.peakRSS = max(e.totals.peakRSS, bytes)
}

// NoteCommandPeakRSS records ru_maxrss of a command, which covers every descendant that was waited for.
func (e *Engine) NoteCommandPeakRSS(bytes uint64) {
	e.loop.do(func() { e.totals.peakRSS = max(e.totals.peakRSS, bytes) })
}

func mergePeakRSS(byComm map[string]aggregate.PeakRSS, p *process) {
	peak, known := byComm[p.info.Comm]
	if p.peakRSS.Bytes > 0 && (known || len(byComm) < maxPeakRSSNames) {
		byComm[p.info.Comm] = aggregate.PeakRSS{Bytes: max(peak.Bytes, p.peakRSS.Bytes), Final: p.peakRSS.Final && (peak.Final || !known)}
	}
}
