package engine

import (
	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/engine/pools"
	"github.com/allocprof/allocprof/loader"
)

const dropPoolTable = "pool_table_full"

func (e *Engine) onPoolCall(call *loader.PoolCall) {
	if p := e.processes[call.PID]; p != nil && p.space != nil && !e.closing {
		e.applyPoolCall(p, call, nil)
	}
}

// applyPoolCall takes the call's sample, or nil.
func (e *Engine) applyPoolCall(p *process, call *loader.PoolCall, sample *aggregate.Allocation) {
	if p.pools == nil {
		p.pools = pools.New(e.modelOf(p))
	}
	if !p.pools.Apply(call, e.wallTime(call.Time), sample) {
		e.report.Drop(dropPoolTable, 1)
	}
}
