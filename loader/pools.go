package loader

// PoolChange is what a PoolCall did.
type PoolChange uint8

// A block comes from a site that is not Pooled, and an object from one that is.
const (
	AllocBlock = PoolChange(bpfPoolChangePOOL_ALLOC_BLOCK)
	// GrowPool is AllocBlock inside a Pooled call.
	GrowPool    = PoolChange(bpfPoolChangePOOL_GROW)
	AllocObject = PoolChange(bpfPoolChangePOOL_ALLOC_OBJECT)
	FreeBlock   = PoolChange(bpfPoolChangePOOL_FREE_BLOCK)
	FreeObject  = PoolChange(bpfPoolChangePOOL_FREE_OBJECT)
	// ResetPool has the pool as its Address.
	ResetPool = PoolChange(bpfPoolChangePOOL_RESET)
)

// PoolCall is a call in a process that has a Pooled site that allocates. Such a process reports all
// its calls but unsampled allocations of blocks under 256 bytes, and the kernel keeps no live set of it.
type PoolCall struct {
	Change        PoolChange
	PID           int
	Address, Size uint64
	// Old is what a realloc was given, and Pool the site's PoolArg. Either may be 0.
	Old, Pool uint64
	// An allocation began at Entered, and returned at Time.
	Entered, Time uint64
}

func (*PoolCall) isEvent() {}

func poolCallOf(p *Process, header bpfEvent, address, size uint64, call bpfPoolCall) PoolCall {
	return PoolCall{PoolChange(call.Change), p.PID(), address, size, call.Old, call.Pool, call.Entered, header.Time}
}
