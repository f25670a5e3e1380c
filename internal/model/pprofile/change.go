package pprofile

import (
	"encoding/json"
	"math"
	"strings"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

const (
	// comparedPrefix starts with #, so that pprof's reports leave the comment out.
	comparedPrefix = "#allocprof-diff "
	// deviationLabel is the standard deviation of a sample's change, in thousandths of a byte.
	deviationLabel = "change_deviation"
	perByte        = 1000
	maxDeviation   = 1 << 50
)

// ComparedComment records what a diff is of.
func ComparedComment(compared *model.Compared) string {
	text, _ := json.Marshal(compared) // strings and a finite number
	return comparedPrefix + string(text)
}

// ComparedOf reads a ComparedComment. It returns nil for a file without one.
func ComparedOf(p *profile.Profile) *model.Compared {
	for _, comment := range p.Comments {
		var c model.Compared
		if text, ok := strings.CutPrefix(comment, comparedPrefix); ok && json.Unmarshal([]byte(text), &c) == nil {
			return &model.Compared{A: human.Text(c.A), B: human.Text(c.B), Measure: human.Text(c.Measure), Variance: min(c.Variance, maxDeviation*maxDeviation)}
		}
	}
	return nil
}

// LabelDeviation records the sampling error of a change, after Label.
func LabelDeviation(sample *profile.Sample, change aggregate.Estimate) {
	if change.Variance > 0 {
		sample.NumLabel[deviationLabel] = []int64{int64(math.Round(perByte * min(math.Sqrt(change.Variance), maxDeviation)))}
	}
}

// VarianceOf reads what LabelDeviation wrote.
func VarianceOf(sample *profile.Sample) float64 {
	if values := sample.NumLabel[deviationLabel]; len(values) > 0 {
		return math.Pow(float64(values[0])/perByte, 2)
	}
	return 0
}
