// Package known lists the runtimes.
package known

import (
	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/internal/stack/runtimes/cpython"
	"github.com/allocprof/allocprof/internal/stack/runtimes/golang"
	"github.com/allocprof/allocprof/internal/stack/runtimes/hotspot"
)

// Runtimes are asked in this order.
var Runtimes = []runtimes.Runtime{
	cpython.Runtime, golang.Runtime, hotspot.Runtime,
}
