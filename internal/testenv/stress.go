package testenv

import (
	"os"
	"strconv"
)

// StressCycles returns how often a stress test repeats: ALLOCPROF_STRESS_CYCLES, or else short.
func StressCycles(short int) int {
	if cycles, err := strconv.Atoi(os.Getenv("ALLOCPROF_STRESS_CYCLES")); err == nil {
		return cycles
	}
	return short
}
