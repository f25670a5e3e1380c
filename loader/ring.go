package loader

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// ring reads a BPF ring buffer in place. cilium/ebpf's reader copies each record, which costs as
// much as unwinding it: a sample holds a whole stack, of which the unwinder reads a few words a frame.
type ring struct {
	// The kernel's two mappings start with the consumer's and the producer's position.
	consumer, producer []byte
	// data is mapped twice in a row, so that no record wraps.
	data []byte
}

func openRing(buffer *ebpf.Map) (r *ring, err error) {
	r = &ring{}
	page, size := os.Getpagesize(), int(buffer.MaxEntries())
	if r.consumer, err = unix.Mmap(buffer.FD(), 0, page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err == nil {
		r.producer, err = unix.Mmap(buffer.FD(), int64(page), page+2*size, unix.PROT_READ, unix.MAP_SHARED)
	}
	if err != nil {
		r.Close() // its error is that of a mapping that was never made
		return nil, fmt.Errorf("map the ring: %w", err)
	}
	r.data = r.producer[page:]
	return r, nil
}

func (r *ring) Close() error { return errors.Join(unix.Munmap(r.consumer), unix.Munmap(r.producer)) }

func position(mapping []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&mapping[0])) }

func (r *ring) used() uint64 {
	consumed := position(r.consumer).Load()
	return position(r.producer).Load() - consumed
}

// read hands over each record that had been reserved when it began. A record is valid until
// handle returns, and must not be changed.
func (r *ring) read(handle func(record []byte)) {
	consumed, produced := position(r.consumer), position(r.producer)
	for at, end := consumed.Load(), produced.Load(); at < end; {
		record := r.data[at&uint64(len(r.data)/2-1):]
		header := (*atomic.Uint32)(unsafe.Pointer(&record[0])).Load()
		if header&unix.BPF_RINGBUF_BUSY_BIT != 0 {
			time.Sleep(10 * time.Microsecond) // its writer may have been preempted, even by us
			continue
		}
		length := header &^ unix.BPF_RINGBUF_DISCARD_BIT
		if length == header {
			handle(record[unix.BPF_RINGBUF_HDR_SZ:][:length:length])
		}
		at += uint64(unix.BPF_RINGBUF_HDR_SZ+length+7) &^ 7
		consumed.Store(at)
	}
}
