package ptrace

import (
	"context"
	"debug/elf"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// Distances from the end of the vDSO at which this package puts code, in the padding after the ELF
// image. The very end is left to an injection.
const resumeCodeDistance, callerCodeDistance = 256, 192

// findVDSOPadding returns the address at that distance from the end of the vDSO.
func (s *stopper) findVDSOPadding(t *Thread, distance uint64) (uint64, error) {
	mappings, err := s.getMappings()
	if err != nil {
		return 0, err
	}
	index := slices.IndexFunc(mappings, func(m proc.Mapping) bool { return m.Path == "[vdso]" })
	if index < 0 {
		return 0, errors.New("the process has no vDSO")
	}
	vdso := mappings[index]
	var header elf.Header64
	if err := t.readValue(vdso.Start, &header); err != nil {
		return 0, err
	}
	imageEnd := vdso.Start + header.Shoff + uint64(header.Shnum)*uint64(header.Shentsize)
	if vdso.End-distance < imageEnd {
		return 0, errors.New("the vDSO has no padding")
	}
	return vdso.End - distance, nil
}

// installCode writes code at address, unless it or something else is there.
func (t *Thread) installCode(address uint64, code string) error {
	present := make([]byte, len(code))
	if err := t.readValue(address, present); err != nil || string(present) == code {
		return err
	}
	for i, value := range present {
		if value != 0 && value != code[i] { // a tracer that was killed may have written a part
			return errors.New("the padding of the vDSO is in use")
		}
	}
	_, err := unix.PtracePokeText(t.TID, uintptr(address), []byte(code))
	return err
}

// WithVDSOCaller is WithCaller with CallerCode in the vDSO, for threads that WithStopped has stopped.
func WithVDSOCaller(ctx context.Context, threads []*Thread, f func(*Caller) error) error {
	t := threads[0]
	code, err := t.stopper.findVDSOPadding(t, callerCodeDistance)
	if err != nil {
		return err
	}
	if err := t.installCode(code, CallerCode); err != nil {
		return err
	}
	memory, err := t.stopper.process.OpenFile("mem", os.O_RDWR)
	if err != nil {
		return err
	}
	defer memory.Close()
	return WithCaller(ctx, t.stopper.process, memory, threads, code, f)
}
