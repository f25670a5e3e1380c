package loader

import (
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/allocprof/allocprof/internal/base/idle"
)

// failures holds the errors that have no caller to return to.
type failures struct {
	count  atomic.Uint64
	untold atomic.Pointer[error]
}

func (f *failures) add(operation string, err error) {
	if err != nil {
		err = fmt.Errorf("%s: %w", operation, err)
		f.count.Add(1)
		f.untold.CompareAndSwap(nil, &err)
	}
}

// TakeError returns the first error since the last call that no method could return, or nil.
// Sampling goes on after each. Drops counts them all, as "sampler_error".
func (s *Sampler) TakeError() error {
	if err := s.failures.untold.Swap(nil); err != nil {
		return *err
	}
	return nil
}

// background runs work until Close, which closes `closing` and source, and then waits for it.
func (s *Sampler) background(source io.Closer, work func(closing <-chan struct{})) {
	closing, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		work(closing)
	}()
	s.closers = append(s.closers, closerFunc(func() error {
		close(closing)
		err := source.Close()
		<-done
		return err
	}))
}

func isClosed(closing <-chan struct{}) bool {
	select {
	case <-closing:
		return true
	default:
		return false
	}
}

func (s *Sampler) wakeOnUrgentEvents() error {
	urgent, err := idle.On(s.shared[bpfMapRing].FD())
	if err != nil {
		return err
	}
	s.background(urgent, func(closing <-chan struct{}) {
		urgent.Until(func() bool { s.Wake(); return false })
		if !isClosed(closing) {
			s.failures.add("wait for events", errors.New("the ring cannot be polled, so events are read late"))
		}
	})
	return nil
}
