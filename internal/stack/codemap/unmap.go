package codemap

import (
	"slices"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// RemoveUnmapped removes the regions that overlap none of mappings, which must list all of the
// process's code. Code that is loaded there later then cannot get the names of the old.
func (s *Space) RemoveUnmapped(mappings []proc.Mapping) {
	mapped := make([]bool, len(s.regions))
	for _, m := range mappings {
		first, end := s.overlapping(m)
		for index := first; index < end; index++ {
			mapped[index] = true
		}
	}
	if !slices.Contains(mapped, false) {
		return
	}
	var remaining []Region // a forked child may share s.regions
	for index, region := range s.regions {
		if mapped[index] {
			remaining = append(remaining, region)
		}
	}
	s.regions = remaining
}
