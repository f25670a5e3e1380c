// Command gen builds the inline hook for both architectures. It runs in internal/hook/inline.
package main

import (
	"cmp"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/hook/inline/shape"
)

var commonFlags = strings.Fields(`-O2 -Wall -Werror -std=gnu11 -fPIC -fvisibility=hidden -ffreestanding -nostdlibinc
	-fno-stack-protector -fasynchronous-unwind-tables -fno-ident -mgeneral-regs-only -Wa,--noexecstack
	-shared -nostdlib -fuse-ld=lld-19 -Wl,--build-id=sha1,--eh-frame-hdr,--hash-style=gnu,-soname,liballocprof.so
	-Wl,-z,defs,-z,now,-z,norelro,-z,initfirst,-z,nodelete,-z,separate-loadable-segments`)

func main() {
	log.SetFlags(0)
	if err := generate(); err != nil {
		log.Fatalf("build the inline hook: %v", err)
	}
}

func generate() error {
	folder, err := os.MkdirTemp("", "allocprof-gen")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	if err := os.WriteFile(filepath.Join(folder, "exports.inc"), []byte(exports()), 0o644); err != nil {
		return err
	}
	for arch, flags := range map[string]string{
		"amd64": "--target=x86_64-linux-gnu",
		"arm64": "--target=aarch64-linux-gnu -mno-outline-atomics",
	} {
		library := "liballocprof_" + arch + ".so"
		args := append(strings.Fields(flags), commonFlags...)
		args = append(args, "-I", folder, "-o", library, "src/hook.c", "src/preload.c", "src/memory.S", "src/entry_"+arch+".S")
		clang := exec.Command("clang-19", args...)
		clang.Stderr = os.Stderr
		if err := clang.Run(); err != nil {
			return fmt.Errorf("%s: %w", library, err)
		}
		if err := os.Chmod(library, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// exports invokes the macro of src/entry.inc for each function in the table of allocators, and
// for each observed function.
func exports() string {
	var lines strings.Builder
	// The hottest come first, and so lie together.
	coldness := func(f allocator.Function) uint {
		return uint(slices.Index([]string{"malloc", "free", "calloc", "realloc"}, f.Name))
	}
	functions := slices.Clone(allocator.Known())
	for _, observed := range shape.ObservedFunctions {
		for _, name := range observed.Names {
			functions = append(functions, shape.DescribeObserved(name))
		}
	}
	slices.SortStableFunc(functions, func(a, b allocator.Function) int { return cmp.Compare(coldness(a), coldness(b)) })
	for _, f := range functions {
		way := shape.WayIn(f)
		if strings.HasPrefix(f.Name, "_Z") {
			way = shape.Any // preload.c chooses an operator's entry once it knows whose it is
		}
		fields := append([]string{f.Name, fmt.Sprint(gnuHash(f.Name)), string(way), fmt.Sprintf("%#x", shape.Encode(f))}, shape.NothrowVariants(f)...)
		fmt.Fprintf(&lines, "export %s\n", strings.Join(fields, ", "))
	}
	return lines.String()
}

func gnuHash(name string) uint32 {
	hash := uint32(5381)
	for _, c := range []byte(name) {
		hash = hash*33 + uint32(c)
	}
	return hash
}
