package debuginfo

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

// BenchmarkAgainstDebugDWARF names 2,000 addresses, spread over all the code of $DWARF_FILE, with
// this package and with debug/dwarf. Each runs in a process of its own, for its peak memory.
func BenchmarkAgainstDebugDWARF(b *testing.B) {
	path := os.Getenv("DWARF_FILE")
	if path == "" {
		b.Skip("set DWARF_FILE to a large file with debug information")
	}
	if reader := os.Getenv("DWARF_READER"); reader != "" {
		runReader(b, reader, path)
	}
	var cpu, peak [2]float64
	for b.Loop() {
		for i, reader := range []string{"ours", "stdlib"} {
			child := exec.Command(os.Args[0], "-test.run=^$", "-test.bench=AgainstDebugDWARF")
			child.Env = append(os.Environ(), "DWARF_READER="+reader)
			output, err := child.CombinedOutput()
			_, result, _ := strings.Cut(string(output), "result:")
			var frames int
			var peakKiB float64
			fmt.Sscan(result, &frames, &peakKiB)
			if err != nil || frames == 0 || peakKiB == 0 {
				b.Fatalf("%s: %v\n%s", reader, err, output)
			}
			used := child.ProcessState.UserTime() + child.ProcessState.SystemTime()
			cpu[i] += used.Seconds()
			peak[i] += peakKiB
			b.Logf("%s: %d frames, %v of CPU, %.0f MiB at the peak", reader, frames, used, peakKiB/1024)
		}
	}
	b.ReportMetric(cpu[1]/cpu[0], "stdlib/ours-cpu")
	b.ReportMetric(peak[1]/peak[0], "stdlib/ours-memory")
}

func runReader(b *testing.B, reader, path string) {
	file, err := objfile.Open(path)
	check(b, err)
	const count = 2000
	text := file.ELF.Section(".text")
	addrs := make([]uint64, count)
	for i := range addrs {
		addrs[i] = text.Addr + text.Size/count*uint64(i)
	}
	var frames int
	if reader == "ours" {
		data := New(file, spill.NewStore("/var/tmp").NewArena(), NewCache(2<<20))
		for i := range addrs {
			found, err := data.Lookup(addrs[i*997%count]) // a profile's addresses come in no order
			check(b, err)
			frames += len(found)
		}
	} else {
		frames = countWithStdlib(b, path, addrs)
	}
	status, err := os.ReadFile("/proc/self/status")
	check(b, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	fmt.Println("result:", frames, peak)
	os.Exit(0)
}

// countWithStdlib is debug/dwarf at its best: it knows all addresses beforehand, loads only the
// sections that it needs, reads each unit once, keeps no index and looks up no names.
func countWithStdlib(b *testing.B, path string, addrs []uint64) (frames int) {
	file, err := elf.Open(path)
	check(b, err)
	section := func(name string) (contents []byte) {
		if s := file.Section(".debug_" + name); s != nil {
			contents = make([]byte, s.Size) // Data would grow its buffer in steps
			_, err := io.ReadFull(s.Open(), contents)
			check(b, err)
		}
		return contents
	}
	data, err := dwarf.New(section("abbrev"), nil, nil, section("info"), section("line"), nil, section("ranges"), section("str"))
	check(b, err)
	for _, name := range []string{"addr", "line_str", "str_offsets", "rnglists"} {
		check(b, data.AddSection(".debug_"+name, section(name)))
	}
	covered := func(entry *dwarf.Entry, sorted []uint64) (inside []uint64) {
		ranges, err := data.Ranges(entry)
		check(b, err)
		for _, r := range ranges {
			from, _ := slices.BinarySearch(sorted, r[0])
			to, _ := slices.BinarySearch(sorted, r[1])
			if !discarded(r[0]) && from < to {
				inside = append(inside, sorted[from:to]...)
			}
		}
		return inside
	}
	var inUnit []uint64
	for entries := data.Reader(); ; {
		entry, err := entries.Next()
		check(b, err)
		if entry == nil {
			return frames
		}
		switch entry.Tag {
		case dwarf.TagCompileUnit, dwarf.TagPartialUnit:
			inUnit = covered(entry, addrs)
			if len(inUnit) == 0 {
				entries.SkipChildren()
				continue
			}
			slices.Sort(inUnit)
			addrs = slices.DeleteFunc(addrs, func(addr uint64) bool { return slices.Contains(inUnit, addr) })
			lines, err := data.LineReader(entry)
			check(b, err)
			for row := new(dwarf.LineEntry); lines != nil && lines.Next(row) == nil; {
			}
		case dwarf.TagSubprogram, dwarf.TagInlinedSubroutine:
			frames += len(covered(entry, inUnit))
		}
	}
}

func check(b *testing.B, err error) {
	if err != nil {
		b.Fatal(err)
	}
}
