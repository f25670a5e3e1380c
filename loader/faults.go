package loader

import "sync"

// Faults says which probes this kernel would kill some processes with. Each field gives the
// reason, and is nil where that kind is safe.
//
// They hold for every process. Seccomp or a shadow stack can come at any time, links outlive an
// exec, and one process's link arms the return probe in all others that have the breakpoint.
type Faults struct {
	// ReturnProbes rules out Site.ReturnProbe.
	ReturnProbes error
	// Calls rules out a Site on a call instruction.
	Calls error
}

var kernelFaults = sync.OnceValue(findFaults)

// KernelFaults tests the kernel, once. That needs the privileges of Load, and starts a child
// process for some milliseconds, whose end sends no signal.
func KernelFaults() Faults { return kernelFaults() }
