// Package sampling gives the chance that a sample had. docs/accuracy.md derives it.
package sampling

import "math"

// Probability is that of an allocation of this size. weight is the bytes that it stands for, if the
// program did the sampling, and else 0.
func Probability(size, weight, interval uint64) (p float64, thinned bool) {
	p = 1
	if size > 0 && size < interval {
		p = -math.Expm1(-float64(size) / float64(interval))
	}
	if weight == 0 || size == 0 {
		return p, false
	}
	stated := float64(size) / float64(max(weight, size))
	return stated, stated < 0.6*p // thinning at least halves a probability
}
