package loader

import "sync/atomic"

// A thread's stack is copied up to its thread pointer, though the thread-local variables below that
// are often more than the stack. They take the same room in every thread, which unwinding shows.

// maxTLSBytes is the most that is left out. A stack that ends further down is taken for a fiber's.
const maxTLSBytes = 128 << 10

// Unwound tells the sampler the stack pointer of the outermost frame that was found in a sample, and
// whether that was the thread's first, so that it can copy less of the next. One goroutine calls it.
func (s *Sample) Unwound(end uint64, complete bool) {
	const slack = 512 // a runtime may mark a frame as the first that has a few of libc's above it
	p, unused := s.Process, s.threadPointer-end-slack
	if s.threadPointer == 0 || unused > maxTLSBytes || p.untrimmed {
		return
	}
	switch known := uint64(atomic.LoadUint32(&p.state.TlsBytes)); {
	case !complete && known != 0:
		p.untrimmed = true
		atomic.StoreUint32(&p.state.TlsBytes, 0)
	case complete && (known == 0 || unused < known):
		atomic.StoreUint32(&p.state.TlsBytes, uint32(unused))
	}
}
