package aggregate

import "math/bits"

// callSite is what the samplers can tell apart without unwinding. The stacks that share one, such as
// the callers of a wrapper around malloc, may be thinned together.
type callSite struct {
	leaf      Frame
	sizeClass int
}

func (s *site) recordThinning(b *block) {
	key := callSite{s.stack.Frames[0], bits.Len64(b.size >> 1)}
	s.sizeClasses |= 1 << key.sizeClass
	if !b.thinned {
		return
	}
	p := s.process
	if p.maxThinnedWeights == nil {
		p.maxThinnedWeights = map[callSite]float64{}
	}
	if _, isKnown := p.maxThinnedWeights[key]; isKnown || len(p.maxThinnedWeights) < p.heap.options.MaxSites {
		p.maxThinnedWeights[key] = max(p.maxThinnedWeights[key], b.weight().Bytes)
	}
}

// getMaxThinnedWeight returns the most bytes that a thinned sample has stood for, at any of the site's call sites.
func (s *site) getMaxThinnedWeight() (weight float64) {
	for classes := s.sizeClasses; classes != 0; classes &= classes - 1 {
		weight = max(weight, s.process.maxThinnedWeights[callSite{s.stack.Frames[0], bits.TrailingZeros64(classes)}])
	}
	return weight
}

// addUnseenVariance widens the intervals of a thinned site's live and peak bytes, and returns the variance that it added.
//
// The variance of the samples that are live says nothing of blocks that all escaped sampling, and
// under thinning those may be gigabytes. If none of a site's blocks was sampled at weight w, the 97.5%
// upper bound of their bytes is 3.7w. If hasUsage is set, the kernel's count of mapped memory bounds them too.
func (s *site) addUnseenVariance(site *Site, hasUsage bool) float64 {
	const upperBound, deviations = 3.7, 1.96
	margin := upperBound * s.getMaxThinnedWeight()
	if p := s.process; hasUsage {
		margin = min(margin, max(float64(p.account.maxData)-p.certainBytes, 0))
	}
	variance := margin * margin / (deviations * deviations)
	site.Live.Variance += variance
	site.Peak.Variance += variance
	site.OwnPeak.Variance += variance
	return variance
}
