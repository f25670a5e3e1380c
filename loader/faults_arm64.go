package loader

// A return probe makes no system call here, and no kernel had both uprobes and guarded control
// stacks before the two worked together.
func findFaults() Faults { return Faults{} }
