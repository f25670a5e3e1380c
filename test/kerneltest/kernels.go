package main

import (
	"fmt"
	"slices"
)

// kernel is a series of Debian's kernels. The meta-package follows its point releases.
type kernel struct {
	series, arch string
	suite, meta  string
	mechanisms   []string // what `allocprof check` must find, best first
}

var kernels = []kernel{
	{"6.1", "amd64", "bookworm", "linux-image-cloud-amd64", []string{"perf"}},
	{"6.12", "amd64", "bookworm", "linux-image-6.12-cloud-amd64", []string{"multi", "perf"}},
	{"6.1", "arm64", "bookworm", "linux-image-cloud-arm64", []string{"perf"}},
	{"6.12", "arm64", "bookworm", "linux-image-6.12-cloud-arm64", []string{"multi", "perf"}},
}

func (k kernel) name() string { return k.series + "-" + k.arch }

func kernelsNamed(names []string) (found []kernel, err error) {
	var known []string
	for _, k := range kernels {
		known = append(known, k.name())
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("name one or more kernels of %q", known)
	}
	for _, name := range names {
		i := slices.Index(known, name)
		if i < 0 {
			return nil, fmt.Errorf("no kernel is called %q: choose from %q", name, known)
		}
		found = append(found, kernels[i])
	}
	return found, nil
}

// architecture is how to build for a machine and how to emulate it.
type architecture struct {
	machine      string // as in GNU triplets and QEMU's name
	console      string
	board        string
	emulator     string
	emulatedCPU  string
	compileFlags []string
}

var architectures = map[string]architecture{
	// With a thread for each CPU, QEMU may run a breakpoint that another CPU has since overwritten.
	// The kernel patches its own code that way, and then dies with "Oops: int3".
	// The features that are left out make copies slow under emulation.
	"amd64": {
		machine: "x86_64", console: "ttyS0", board: "q35",
		emulator: "tcg,thread=single", emulatedCPU: "max,la57=off,erms=off,fsrm=off,avx2=off",
	},
	// QEMU's own signing algorithm is many times faster to emulate than the standard one.
	"arm64": {
		machine: "aarch64", console: "ttyAMA0", board: "virt,gic-version=max",
		emulator: "tcg", emulatedCPU: "max,pauth-impdef=on,sve=off",
		compileFlags: []string{"-mbranch-protection=pac-ret"},
	},
}

func (a architecture) triplet() string { return a.machine + "-linux-gnu" }
