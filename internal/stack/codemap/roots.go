package codemap

import (
	"iter"
	"sync/atomic"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// root is a root folder, shared by the processes that have it.
type root struct {
	*proc.Root
	// objects counts the open files that look for debug files here. Any goroutine may close one.
	objects atomic.Int64
}

func (f *Files) rootOf(p *proc.Process) (*root, error) {
	opened, err := p.Root()
	if err != nil {
		return nil, err
	}
	id := opened.ID()
	if f.roots[id] == nil {
		f.roots[id] = &root{Root: opened}
	} else {
		opened.Close()
	}
	return f.roots[id], nil
}

func (f *Files) collectRoots(spaces iter.Seq[*Space]) {
	used := map[*root]bool{}
	for s := range spaces {
		used[s.root] = true
	}
	for id, r := range f.roots {
		if !used[r] && r.objects.Load() == 0 {
			r.Close()
			delete(f.roots, id)
		}
	}
}
