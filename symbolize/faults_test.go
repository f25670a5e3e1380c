package symbolize

import (
	"bytes"
	"debug/elf"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// wantAllocationsUnder counts garbage too. It is for tests that do not run in parallel.
func wantAllocationsUnder(t *testing.T, limit uint64, work func()) {
	t.Helper()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > limit {
		t.Errorf("allocated %d bytes, want at most %d", allocated, limit)
	}
}

// withPaddedDWARF builds store.c behind a unit that holds the given number of zeros.
func withPaddedDWARF(t *testing.T, size int, flags string) string {
	padding := filepath.Join(t.TempDir(), "padding.s")
	must(t, os.WriteFile(padding, fmt.Appendf(nil, `
		.section .note.GNU-stack
		.section .debug_abbrev
		.byte 0
		.section .debug_info
		.long %d + 7, 4
		.short 0
		.byte 8
		.zero %[1]d
	`, size), 0o600))
	return buildStore(t, flags+" "+padding)
}

func TestLargeDWARFCostsLittleMemory(t *testing.T) {
	const size = 48 << 20
	for _, flags := range []string{"", "-gz=zlib"} {
		program := withPaddedDWARF(t, size, flags)
		s, call := newSymbolizer(t), callOf(t, program, "malloc")
		key := add(t, s, program, "")
		wantAllocationsUnder(t, 2<<20, func() { s.Resolve(key, call) })
		if status := s.Status(); status.ScratchLimit < 2*size {
			testenv.Missing(t, "a temporary folder on a disk")
		}
		wantFunctions(t, s.Resolve(key, call), storeFrames...)
		wantProblem(t, s, "")
		if s.Remove(key); s.Status().ScratchBytes != 0 {
			t.Errorf("after Remove: %+v", s.Status())
		}
	}
}

func TestDecompressionBombCostsOnlyTheLines(t *testing.T) {
	t.Parallel()
	program := withPaddedDWARF(t, 65<<20, "-gz=zlib")
	s := newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, program, ""), callOf(t, program, "malloc")), storeSymbol...)
	wantProblem(t, s, "claim to unpack")
}

func TestTruncatedFile(t *testing.T) {
	program := buildStore(t, "-rdynamic")
	file := openELF(t, program)
	main, _ := file.Offset(addressOf(t, program, elf.SHT_SYMTAB, "main"))

	s := newSymbolizer(t)
	s.Add(File{Key: "k", Path: "cut", Contents: file, Size: file.Size - 100})
	wantFunctions(t, s.Resolve("k", main), "main")
	wantProblem(t, s, "section headers of cut")

	s = newSymbolizer(t)
	s.Add(File{Key: "k", Path: "script", Contents: strings.NewReader("#!/bin/sh"), Size: 9})
	wantFunctions(t, s.Resolve("k", main))
	wantProblem(t, s, "not an ELF file")

	// A file that objfile opened knows that it was cut since; a plain one only ends early.
	s, plain := newSymbolizer(t), newSymbolizer(t)
	key, call := add(t, s, program, ""), callOf(t, program, "malloc")
	plain.Add(File{Key: key, Path: program, Contents: file.OS(), Size: file.Size})
	s.Resolve(key, main)
	plain.Resolve(key, main)
	must(t, os.Truncate(program, 0))
	for want, s := range map[string]*Symbolizer{"overwritten": s, "EOF": plain} {
		wantFunctions(t, s.Resolve(key, call))
		wantProblem(t, s, want)
	}
}

// resolveImage fails on the panics that a Symbolizer only reports.
func resolveImage(t *testing.T, s *Symbolizer, image []byte, offset uint64) {
	s.Add(File{Key: "k", Contents: bytes.NewReader(image), Size: int64(len(image))})
	defer s.Remove("k")
	s.Resolve("k", offset)
	s.ResolveData("k", offset)
	status := s.Status()
	if status.CacheBytes > status.CacheLimit || strings.Contains(fmt.Sprint(status.Problems), "malformed file") {
		t.Fatalf("%+v", status)
	}
}

func TestCorruptFiles(t *testing.T) {
	t.Parallel()
	random, s := rand.New(rand.NewPCG(1, 2)), newSymbolizer(t)
	for _, flags := range []string{"-gdwarf-4", "-gdwarf-5", "-gz"} {
		program := buildStore(t, flags+" -ffunction-sections -Wl,--gc-sections,-z,noseparate-code,-z,norelro")
		call := callOf(t, program, "malloc")
		intact, err := os.ReadFile(program)
		must(t, err)
		for range 1000 {
			image := slices.Clone(intact)
			for range 1 + random.IntN(30) {
				image[random.IntN(len(image))] = []byte{0, 0x7f, 0xff, byte(random.Uint32())}[random.IntN(4)]
			}
			resolveImage(t, s, image, call)
		}
	}
}

func TestCachesStayBoundedUnderConcurrentUse(t *testing.T) {
	t.Parallel()
	program := buildStore(t, "-gz")
	s, file, call := newSymbolizer(t), openELF(t, program), callOf(t, program, "malloc")
	key := add(t, s, program, "")
	var users sync.WaitGroup
	for user := range uint64(4) {
		users.Go(func() {
			for round := range uint64(30) {
				s.Add(File{Key: "shared", Contents: file, Size: file.Size})
				s.Resolve("shared", call)
				s.Remove("shared")
				wantFunctions(t, s.Resolve(key, call), storeFrames...)
				for i := range uint64(1000) {
					s.Resolve(key, (user+1)<<40|round<<20|i)
				}
				s.Status()
			}
		})
	}
	users.Wait()
	if status := s.Status(); status.CacheBytes < resultBytes-1024 || status.CacheBytes > resultBytes+1<<20 {
		t.Errorf("the cache of %d bytes should be full, and no more: %+v", resultBytes, status)
	}
}
