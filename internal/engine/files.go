package engine

import (
	"slices"
	"time"

	"github.com/allocprof/allocprof/internal/stack/codemap"
)

const collectTicks = 30

// collectFiles closes the files that nothing needs any more.
func (e *Engine) collectFiles() {
	e.releaseFiles()
	if e.upkeep.ticks%collectTicks == 0 || e.files.Len() > codemap.MaxObjects*3/4 {
		e.files.Collect(slices.Collect(e.spaces), e.catalog.Pinned(), e.heap.Files(), e.catalog.Forget)
	}
}

// releaseFiles closes those that would harm their owner, as deleted ones do.
func (e *Engine) releaseFiles() {
	e.files.Release(time.Now(), e.spaces, e.catalog.Pinned(), e.catalog.Forget)
}

func (e *Engine) spaces(yield func(*codemap.Space) bool) {
	if e.emptySpace != nil && !yield(e.emptySpace) {
		return
	}
	for _, p := range e.processes {
		if p.space != nil && !yield(p.space) {
			return
		}
	}
}
