// Package golang follows a stack between a goroutine and its thread. C code, and parts of Go's
// runtime, run on the thread's own stack, and their callers are on the goroutine's.
//
// Go's frames are native ones: the unwinder crosses them, and the symbolizer names them.
package golang

import (
	"bytes"
	"debug/elf"
	"errors"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/pclntab"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/internal/stack/unwind/flow"
)

// Runtime is Go, from 1.18.
var Runtime = runtimes.Runtime{Name: "go", Inspect: inspect}

// role is what a function of the runtime does to the stack.
type role int

const (
	callsC      role = iota // goes to the thread's stack, and notes there where it came from
	callsSystem             // goes to the thread's stack
	growsStack              // the same, from a function's prologue
	schedules               // leaves the goroutine for good
	callsBack               // comes from C, and goes to the goroutine's stack
)

var roles = map[string]role{
	"runtime.asmcgocall": callsC, "runtime.systemstack": callsSystem, "runtime.morestack": growsStack,
	"runtime.mcall": schedules, "runtime.cgocallback": callsBack,
}

// switcher is a function with a role.
type switcher struct {
	role
	start, end uint64
	frameSize  int32
}

type build struct {
	arch      *flow.Arch
	switchers []switcher
	slot      tlsSlot
	// Where asmcgocall notes the goroutine, and the depth of its stack, above the new stack pointer.
	gAt, depthAt uint64
}

func inspect(file *objfile.File) (runtimes.Build, error) {
	table, err := pclntab.Open(file)
	if table == nil {
		return nil, err
	}
	b, slotUser, findSlot := &build{arch: flow.X86, gAt: 8}, "runtime.asmcgocall", slotOnX86
	if file.ELF.Machine == elf.EM_AARCH64 {
		b, slotUser, findSlot = &build{arch: flow.ARM64, depthAt: 8}, "runtime.load_g", slotOnARM64
	}
	found, pastSwitchers := false, false
	for f, end := range table.RuntimeAssembly() {
		name := f.Name()
		if pastSwitchers = pastSwitchers || name == "runtime.goexit"; pastSwitchers && found {
			break
		}
		if role, ok := roles[name]; ok && len(b.switchers) < len(roles) {
			b.switchers = append(b.switchers, switcher{role, f.Entry, end, fullFrameSize(f)})
		}
		if name != slotUser || found {
			continue
		}
		code := file.ReadAddr(f.Entry, min(end-f.Entry, maxCodeBytes))
		b.slot, found = findSlot(code, f.Entry)
		if b.arch == flow.X86 && bytes.Contains(code, []byte(roomForWindows)) {
			b.gAt, b.depthAt = 48, 40
		}
	}
	if !found {
		return nil, errors.New("this version of Go finds its goroutines in an unknown way")
	}
	return b, nil
}

const (
	prologueBytes, maxCodeBytes = 64, 1024
	// roomForWindows is how asmcgocall used to make room on every system: sub $64, %rsp.
	roomForWindows = "\x48\x83\xec\x40"
)

func fullFrameSize(f pclntab.Func) (largest int32) {
	for offset := uint64(0); offset < prologueBytes; offset += 4 {
		size, _ := f.FrameSize(f.Entry + offset)
		largest = max(largest, size)
	}
	return largest
}

func (b *build) Attach(process runtimes.Process) (runtimes.Reader, error) {
	return &reader{build: b, bias: process.Bias}, nil
}
