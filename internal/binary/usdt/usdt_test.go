package usdt

import (
	"debug/elf"
	"path/filepath"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/allocator/elftest"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

func build(t testing.TB, machine string) string {
	path := filepath.Join(t.TempDir(), "probes")
	testenv.Run(t, machine+"-linux-gnu-gcc", "-O2", "-Wall", "-Werror", "-static", "-nostdlib",
		"-Wl,-ebare,-z,max-page-size=16,-z,common-page-size=16", "-o", path, "testdata/probes.c")
	return path
}

func read(t *testing.T, path string) (probes map[string]Probe, symbols map[string]uint64) {
	f := elftest.Open(t, path)
	probes, symbols = map[string]Probe{}, map[string]uint64{}
	for _, probe := range Probes(f) {
		probes[probe.Provider+":"+probe.Name] = probe
	}
	for symbol := range f.Symbols(elf.SHT_SYMTAB) {
		symbols[string(symbol.Name)] = symbol.Addr
	}
	return probes, symbols
}

func TestCompiledProbes(t *testing.T) {
	for machine, registers := range map[string][2]int{"x86_64": {5, 4}, "aarch64": {0, 1}} {
		t.Run(machine, func(t *testing.T) {
			path := build(t, machine)
			probes, symbols := read(t, path)
			if bare := probes["shop:bare"]; bare.Addr != symbols["site_bare"] || bare.Semaphore != 0 || bare.Args != nil || bare.Err != nil {
				t.Errorf("bare is %+v", bare)
			}
			want := []Arg{
				{Kind: Register, Register: registers[0], Size: 8},
				{Kind: Register, Register: registers[1], Size: 4, Signed: true},
				{Kind: Memory, Register: registers[0], Value: 24, Size: 8, Signed: true},
				{Kind: Constant, Value: -7, Size: 4, Signed: true},
			}
			mixed := probes["shop:mixed"]
			if mixed.Addr != symbols["site_mixed"] || mixed.Semaphore != symbols["enabled"] || !slices.Equal(mixed.Args, want) {
				t.Errorf("mixed is %+v, want arguments %+v", mixed, want)
			}
			if indexed := probes["shop:indexed"]; indexed.Err == nil || indexed.Args != nil {
				t.Errorf("an indexed operand gives %+v, want an error", indexed)
			}

			const shift = 0x1000
			testenv.Run(t, machine+"-linux-gnu-objcopy", "--change-section-vma", ".stapsdt.base+0x1000", path)
			moved, _ := read(t, path)
			if got := moved["shop:mixed"]; got.Addr != mixed.Addr+shift || got.Semaphore != mixed.Semaphore+shift || moved["shop:bare"].Semaphore != 0 {
				t.Errorf("with the base moved, probes are %+v", moved)
			}
		})
	}
}

// Debian builds libstdc++ with sys/sdt.h itself.
func TestProbesOfLibstdcxx(t *testing.T) {
	probes, _ := read(t, testenv.Library(t, "libstdc++.so.6"))
	if len(probes) == 0 {
		testenv.Missing(t, "a libstdc++ with probes")
	}
	if throw := probes["libstdcxx:throw"]; throw.Addr == 0 || len(throw.Args) != 2 || throw.Args[0].Size != 8 {
		t.Errorf("libstdcxx:throw is %+v", throw)
	}
}

func TestOperands(t *testing.T) {
	const x86, arm64 = elf.EM_X86_64, elf.EM_AARCH64
	for _, c := range []struct {
		machine elf.Machine
		text    string
		want    Arg
	}{
		{x86, "1@%r9b", Arg{Kind: Register, Register: 9, Size: 1}},
		{x86, "%rdx", Arg{Kind: Register, Register: 1, Size: 8}},
		{x86, "8@(%rsp)", Arg{Kind: Memory, Register: 7, Size: 8}},
		{x86, "2@-0x10(%rbp)", Arg{Kind: Memory, Register: 6, Value: -16, Size: 2}},
		{x86, "8@$18446744073709551615", Arg{Kind: Constant, Value: -1, Size: 8}},
		{arm64, "8@[sp]", Arg{Kind: Memory, Register: 31, Size: 8}},
		{arm64, "8@[x29, #-8]", Arg{Kind: Memory, Register: 29, Value: -8, Size: 8}},
		{arm64, "4@w30", Arg{Kind: Register, Register: 30, Size: 4}},
		{arm64, "8@xzr", Arg{Kind: Constant, Size: 8}},
	} {
		if got, err := parseArgs(c.machine, c.text); err != nil || !slices.Equal(got, []Arg{c.want}) {
			t.Errorf("%s is %+v, %v; want %+v", c.text, got, err, c.want)
		}
	}
	for machine, texts := range map[elf.Machine][]string{
		x86:   {"8@total(%rip)", "8@8(%rip)", "1@%ah", "3@%rax", "8f@%xmm0", "8@%fs:16(%rax)", "8@(%eax)", "8@$total", "8@", "8@x0"},
		arm64: {"8@x31", "8@[x0, x1]", "8@[x0, 8]!", "8@[x0, #:lo12:total]", "8@[x0", "8@%rax"},
	} {
		for _, text := range texts {
			if got, err := parseArgs(machine, text); err == nil {
				t.Errorf("%s is %+v, want an error", text, got)
			}
		}
	}
}

func FuzzProbes(f *testing.F) {
	elftest.Fuzz(f, []string{build(f, "x86_64"), build(f, "aarch64")}, func(t *testing.T, file *objfile.File) {
		for _, probe := range Probes(file) {
			for _, arg := range probe.Args {
				if probe.Err != nil || arg.Register < 0 || arg.Register > 31 || arg.Size < 1 || arg.Size > 8 {
					t.Errorf("impossible probe %+v", probe)
				}
			}
		}
	})
}
