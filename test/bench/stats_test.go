package bench

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
)

// estimate is a mean, and half the width of its 95% confidence interval.
type estimate struct{ mean, margin float64 }

func exactly(value float64) estimate { return estimate{mean: value} }

// in gives three digits of the mean, and as many decimals of the margin.
func (e estimate) in(unit string) string {
	decimals := 0
	if e.mean != math.Round(e.mean) {
		decimals = min(max(2-int(math.Floor(math.Log10(math.Abs(e.mean)))), 0), 2)
	}
	if e.margin == 0 {
		return fmt.Sprintf("%.*f%s", decimals, e.mean, unit)
	}
	return fmt.Sprintf("%.*f ± %.*f%s", decimals, e.mean, decimals, e.margin, unit)
}

// percentMore turns a ratio into the excess over 1.
func (e estimate) percentMore() estimate { return estimate{100 * (e.mean - 1), 100 * e.margin} }

// series holds one figure for each round.
type series []float64

func (s series) mean() (e estimate) {
	n, squares := float64(len(s)), 0.0
	for _, x := range s {
		e.mean += x / n
	}
	for _, x := range s {
		squares += (x - e.mean) * (x - e.mean)
	}
	e.margin = studentT(len(s)-1) * math.Sqrt(squares/(n-1)/n)
	return e
}

// studentT is the 97.5th percentile: from the table, and then by Fisher's expansion, within 0.5%.
func studentT(freedom int) float64 {
	if table := []float64{12.706, 4.303, 3.182, 2.776, 2.571}; freedom <= len(table) {
		return table[freedom-1]
	}
	n := float64(freedom)
	return 1.96 + 2.372/n + 2.823/(n*n)
}

func (s series) median() float64 { return slices.Sorted(slices.Values(s))[len(s)/2] }

// minus and over compare round by round, so that the machine's drift cancels.
func (s series) minus(base series) estimate {
	var differences series
	for i := range s {
		differences = append(differences, s[i]-base[i])
	}
	return differences.mean()
}

// over takes the geometric mean, since the plain mean of noisy ratios reads high.
func (s series) over(base series) estimate {
	var logs series
	for i := range s {
		logs = append(logs, math.Log(s[i]/base[i]))
	}
	e := logs.mean()
	return estimate{math.Exp(e.mean), math.Exp(e.mean) * math.Expm1(e.margin)}
}

// contender is one way to run a workload.
type contender struct {
	name    string
	measure func() float64
}

// interleave measures every contender once a round, in a new random order each time.
func interleave(rounds int, contenders []contender) map[string]series {
	results := map[string]series{}
	for range rounds {
		for _, i := range rand.Perm(len(contenders)) {
			c := contenders[i]
			results[c.name] = append(results[c.name], c.measure())
		}
	}
	return results
}

// minus is for independent estimates.
func (e estimate) minus(other estimate) estimate {
	return estimate{e.mean - other.mean, math.Hypot(e.margin, other.margin)}
}
