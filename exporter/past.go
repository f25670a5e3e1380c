package exporter

import (
	"math"
	"slices"
	"sort"
	"time"

	"github.com/allocprof/allocprof/aggregate"
)

// savedPast is a site's past as one list. Each point is the index of the first moment that reads it, or
// the number of moments if none does; then bytes, objects, their variance, and that of the allocated bytes.
type savedPast []float64

const pointFields = 5

func savePast(past aggregate.Past, snapshot *aggregate.Snapshot) (saved savedPast) {
	for _, point := range past {
		moment := float64(sort.Search(len(snapshot.History), func(i int) bool { return snapshot.History[i].Time.Sub(snapshot.Start) >= point.At }))
		if last := len(saved) - pointFields; last >= 0 && saved[last] == moment {
			saved = saved[:last]
		}
		held := saveEstimate(point.Held)
		saved = append(saved, moment, held[0], held[1], held[2], math.Round(point.AllocatedVariance))
	}
	return saved
}

// restore needs the snapshot's History. It leaves out points that are out of order.
func (s savedPast) restore(snapshot *aggregate.Snapshot) (past aggregate.Past) {
	for point := range slices.Chunk(s[:len(s)-len(s)%pointFields], pointFields) {
		when := snapshot.Time
		if moment := point[0]; moment >= 0 && moment < float64(len(snapshot.History)) {
			when = snapshot.History[int(moment)].Time
		} else if n := len(snapshot.History); n > 0 && !when.After(snapshot.History[n-1].Time) {
			when = snapshot.History[n-1].Time.Add(time.Nanosecond)
		}
		if at := when.Sub(snapshot.Start); len(past) == 0 || at > past[len(past)-1].At {
			past = append(past, aggregate.Point{At: at, Held: savedEstimate(point[1:4]).restore(), AllocatedVariance: point[4]})
		}
	}
	return past
}

// magnitude is that of the largest point.
func (s savedPast) magnitude() (largest magnitude) {
	for point := range slices.Chunk(s[:len(s)-len(s)%pointFields], pointFields) {
		var m magnitude
		m.addEstimates(savedEstimate(point[1:4]), savedEstimate{2: point[4]})
		largest = max(largest, m)
	}
	return largest
}
