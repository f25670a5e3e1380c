package uprobe

import (
	"sync"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/uprobe/trapcost"
	"github.com/allocprof/allocprof/loader"
)

// Kernel is what the hooks that use uprobes share. It is safe for concurrent use.
type Kernel struct {
	hook.Env
	// Prices is what a probe costs on this machine.
	Prices  trapcost.Prices
	maxRate int

	// mu guards plans, and the counts of all Links. Nothing slow is done under it.
	mu    sync.Mutex
	plans map[*hook.File]*plan
}

// NewKernel measures the cost of a probe, which also shows that probes work. maxRate is as in loader.Sampling.
func NewKernel(env hook.Env, maxRate int) (k *Kernel, err error) {
	k = &Kernel{Env: env, maxRate: maxRate, plans: map[*hook.File]*plan{}}
	k.Prices, err = trapcost.Measure(env.Sampler, loader.KernelFaults().ReturnProbes == nil, func(self *loader.Process, done func()) {
		self.Stop()
		env.Release(func() { self.Detach() }, func() {
			done()
			self.Close()
		})
	})
	return k, err
}

// KernelNote says what this kernel makes allocprof do differently, or is empty.
func KernelNote() string {
	if fault := loader.KernelFaults().ReturnProbes; fault != nil {
		return "slower probes at each function's exits stand in for return probes: " + fault.Error()
	}
	return ""
}

func (k *Kernel) planOf(file *hook.File) *plan {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.plans[file] == nil {
		pl := &plan{file: file, kernel: k, prepared: map[variant]*loader.Probes{}, links: map[*Links]struct{}{}}
		k.plans[file] = pl
		file.OnClose(func() {
			pl.close()
			k.mu.Lock()
			defer k.mu.Unlock()
			delete(k.plans, file)
		})
	}
	return k.plans[file]
}
