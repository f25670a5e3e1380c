package flow

import (
	"bytes"
	"debug/elf"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/internal/testenv"
)

// sameCaller compares a guess with the compiler's row, on a stack whose words are all different.
// They cannot be compared where only the guess says how far the stack pointer is from the CFA.
func sameCaller(arch *Arch, guess, truth *cfi.Row, stack *cfi.Stack) (same, comparable bool) {
	if guess.CFA.Kind != cfi.IsRegister || truth.CFA.Kind != cfi.IsRegister || truth.CFA.Base == arch.FP && guess.CFA.Base != arch.FP {
		return false, false
	}
	frame := cfi.Frame{Known: arch.Preserved | 1<<arch.SP}
	frame.R[arch.SP], frame.R[arch.FP] = stack.Base+4096, stack.Base+4096
	for _, rule := range truth.Saved {
		if truth.CFA.Base == arch.SP && rule.Column == arch.FP {
			frame.R[arch.FP] += uint64(truth.CFA.Offset + rule.Offset)
		}
	}
	var got, want cfi.Frame
	if !truth.Apply(&arch.ABI, &frame, &want, stack) {
		return false, false
	}
	same = guess.Apply(&arch.ABI, &frame, &got, stack) && got.PC == want.PC && got.R[arch.SP] == want.R[arch.SP]
	fp, known := got.Get(arch.FP)
	return same && (!known || fp == want.R[arch.FP]), true
}

// glibc has tables, which the analysis does not read: so they are an oracle for thousands of calls.
func TestGuessesAgreeWithTheCompiler(t *testing.T) {
	const stride = 5
	stack := &cfi.Stack{Base: 1 << 20, Data: make([]byte, 1<<17)}
	for i := 0; i < len(stack.Data); i += wordBytes {
		stack.Data[i], stack.Data[i+1], stack.Data[i+2], stack.Data[i+3] = byte(i), byte(i>>8), byte(i>>16), 0xff
	}
	for _, compiler := range []string{"gcc", "aarch64-linux-gnu-gcc"} {
		f, err := objfile.Open(strings.TrimSpace(testenv.Run(t, compiler, "-print-file-name=libc.so.6")))
		if err != nil {
			t.Fatal(err)
		}
		defer f.Close()
		arch := map[elf.Machine]*Arch{elf.EM_X86_64: X86, elf.EM_AARCH64: ARM64}[f.ELF.Machine]
		text, index := f.ELF.Section(".text"), cfi.NewIndex(f)
		code := &Code{Arch: arch, File: f, Start: text.Offset, End: text.Offset + text.Size}
		var seen, calls, unanswered, compared, wrong int
		for at := code.Start; at < code.End; {
			in := code.instruction(at)
			if at += max(in.size, arch.step); !in.control.isCall() {
				continue
			}
			addr := at - 1 - text.Offset + text.Addr
			fde, _ := index.Find(addr)
			truth, ok := fde.Row(addr)
			if seen++; seen%stride != 0 || !ok || addr >= fde.End {
				continue
			}
			calls++
			guess, ok := code.Guess(at, true)
			if !ok {
				unanswered++
			} else if same, comparable := sameCaller(arch, &guess, &truth, stack); comparable {
				if compared++; !same {
					wrong++
					t.Logf("%#x: guessed %+v, want %+v", addr+1, guess, truth)
				}
			}
		}
		t.Logf("%v: %d calls, %d unanswered, %d compared, %d wrong", f.ELF.Machine, calls, unanswered, compared, wrong)
		if compared < 1000 || unanswered > calls/20 || wrong > compared/500 {
			t.Errorf("%v: want under 5%% unanswered and under 0.2%% wrong", f.ELF.Machine)
		}
	}
}

func TestV8Handler(t *testing.T) {
	// call *%rax; mov (%rbp), %rbp; add $0x58, %rsp; jmp *%rcx
	data := "\xff\xd0\x48\x8b\x6d\x00\x48\x83\xc4\x58\xff\xe1"
	code := &Code{Arch: X86, File: strings.NewReader(data), End: uint64(len(data))}
	if row, ok := code.Guess(2, true); !ok || row.CFA != (cfi.Rule{Kind: cfi.IsRegister, Base: rbp, Offset: 16}) {
		t.Errorf("got %+v, %v; want the CFA at rbp+16", row, ok)
	}
}

func TestVectorInstructions(t *testing.T) {
	// call *%rax; vzeroupper; shlx %rax, %rcx, %rbx; add $0x18, %rsp; ret
	data := "\xff\xd0\xc5\xf8\x77\xc4\xe2\xf9\xf7\xd9\x48\x83\xc4\x18\xc3"
	code := &Code{Arch: X86, File: strings.NewReader(data), End: uint64(len(data))}
	row, ok := code.Guess(2, true)
	if !ok || row.CFA != (cfi.Rule{Kind: cfi.IsRegister, Base: rsp, Offset: 32}) {
		t.Fatalf("got %+v, %v; want the CFA at rsp+32", row, ok)
	}
	frame, caller := cfi.Frame{Known: X86.Preserved | 1<<rsp}, cfi.Frame{}
	ok = row.Apply(&X86.ABI, &frame, &caller, &cfi.Stack{Data: make([]byte, 32)})
	if lost := X86.Preserved &^ caller.Known; !ok || lost != 1<<rbx {
		t.Errorf("got %v, with registers %#b lost; want only rbx lost", ok, lost)
	}
}

func FuzzGuess(f *testing.F) {
	f.Add([]byte("\x55\x48\x89\xe5\x48\x83\xec\x20\xff\xd7\x74\xfc\xc9\xc3"), uint16(10))
	f.Add([]byte("\x53\xe8\x00\x00\x00\x00\xeb\xfe"), uint16(6))
	f.Add([]byte("\xfd\x7b\xbd\xa9\xfd\x03\x00\x91\x00\x00\x3f\xd6\xfd\x7b\xc3\xa8\xc0\x03\x5f\xd6"), uint16(12))
	f.Fuzz(func(t *testing.T, data []byte, at uint16) {
		for _, arch := range []*Arch{X86, ARM64} {
			code := &Code{Arch: arch, File: bytes.NewReader(data), End: uint64(len(data))}
			code.IsStartup(0, uint64(at))
			code.SetsFramePointer(uint64(at))
			code.Guess(uint64(at), false)
			if row, ok := code.Guess(uint64(at), true); ok && !code.FollowsCall(uint64(at)) {
				t.Fatalf("%+v for an address that follows no call", row)
			}
		}
	})
}
