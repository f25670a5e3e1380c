package symbolize_test

import (
	"fmt"
	"log"
	"os"

	"github.com/allocprof/allocprof/symbolize"
)

// Name the code at an offset in a library, with the calls that were inlined there.
func Example() {
	file, err := os.Open("/usr/lib/x86_64-linux-gnu/libc.so.6")
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		log.Fatal(err)
	}
	symbols := symbolize.New(symbolize.Options{})
	defer symbols.Close()
	symbols.Add(symbolize.File{Key: "libc", Path: file.Name(), Contents: file, Size: info.Size()})

	for _, line := range symbols.Resolve("libc", 0x98930) {
		fmt.Printf("%s at %s:%d\n", line.Function, line.File, line.Line)
	}
}

// Name code that a JIT compiler generated. Each line of its perf map has an address, a size and a name.
func ExampleSymbolizer_AddPerfMap() {
	perfMap, err := os.CreateTemp("", "perf-*.map")
	if err != nil {
		log.Fatal(err)
	}
	defer os.Remove(perfMap.Name())
	defer perfMap.Close()
	fmt.Fprintln(perfMap, "7f0000001000 80 parseRequest")

	symbols := symbolize.New(symbolize.Options{})
	defer symbols.Close()
	symbols.AddPerfMap("jit", func() (*os.File, error) { return os.Open(perfMap.Name()) })
	fmt.Println(symbols.Resolve("jit", 0x7f0000001040)[0].Function)
	// Output: parseRequest
}
