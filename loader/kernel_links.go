package loader

import (
	"errors"
	"io"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
)

// attachToKernel attaches a program to the tracepoint or kernel function in its section name.
func attachToKernel(spec *ebpf.ProgramSpec, program *ebpf.Program) (link.Link, error) {
	switch {
	case spec.Type == ebpf.RawTracepoint:
		return link.AttachRawTracepoint(link.RawTracepointOptions{Name: spec.AttachTo, Program: program})
	case !hasKprobes():
		return nil, errors.New("this kernel has no kprobes: use one built with CONFIG_KPROBE_EVENTS")
	case strings.HasPrefix(spec.SectionName, "kretprobe/"):
		return link.Kretprobe(spec.AttachTo, program, nil)
	}
	return link.Kprobe(spec.AttachTo, program, nil)
}

// attachKernelPrograms loads and attaches the named programs in order, up to the first that fails.
// They stay attached until the Sampler is closed.
func (s *Sampler) attachKernelPrograms(names ...string) error {
	for _, name := range names {
		spec := s.spec.Programs[name]
		program, err := s.program(programKind{name: name})
		var attached io.Closer
		if err == nil {
			attached, err = attachToKernel(spec, program)
		}
		if err != nil {
			return explain("attach to "+spec.SectionName, err)
		}
		s.onClose(attached)
	}
	return nil
}

// countTracepointArguments returns 0 if the kernel's BTF does not describe the tracepoint.
func (s *Sampler) countTracepointArguments(name string) int {
	types, err := s.types.Kernel()
	if err != nil {
		return 0
	}
	var tracepoint *btf.Typedef
	if types.TypeByName("btf_trace_"+name, &tracepoint) != nil {
		return 0
	}
	pointer, ok := tracepoint.Type.(*btf.Pointer)
	if !ok {
		return 0
	}
	function, ok := pointer.Target.(*btf.FuncProto)
	if !ok {
		return 0
	}
	return len(function.Params) - 1 // the first is the probe's private data
}
