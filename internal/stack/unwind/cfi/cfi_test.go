package cfi

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

var (
	x86Names = strings.Fields("rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15")
	x86      = ABI{SP: 7, FP: 6, Preserved: 1 << 6}
)

func readelfColumn(name string) int {
	if n, err := strconv.Atoi(strings.TrimPrefix(name, "x")); err == nil {
		return n
	}
	if name == "sp" {
		return 31
	}
	return slices.Index(x86Names, name)
}

func readelfRule(rule Rule) string {
	return map[Kind]string{
		Same: "u", Undefined: "u", atExpression: "exp", isExpression: "vexp", IsRegister: fmt.Sprint("r", rule.Base),
		AtCFA: fmt.Sprintf("c%+d", rule.Offset), IsCFA: fmt.Sprintf("v%+d", rule.Offset),
	}[rule.Kind]
}

func TestEveryRowOfLibcAgreesWithReadelf(t *testing.T) {
	registerName := regexp.MustCompile(` \(\w+\)`)
	for _, compiler := range []string{"gcc", "aarch64-linux-gnu-gcc"} {
		path := strings.TrimSpace(testenv.Run(t, compiler, "-print-file-name=libc.so.6"))
		f, err := objfile.Open(path)
		if err != nil {
			t.Fatal(err)
		}
		defer f.Close()
		var (
			index, rows = NewIndex(f), 0
			start, end  uint64
			columns     []string
		)
		listing := testenv.Run(t, "readelf", "--debug-dump=frames-interp,no-follow-links", path)
		for line := range strings.Lines(registerName.ReplaceAllString(listing, "")) {
			fields := strings.Fields(line)
			if len(fields) > 3 && (fields[3] == "CIE" || fields[3] == "FDE") {
				start, end = 0, 0
				fmt.Sscanf(fields[len(fields)-1], "pc=%x..%x", &start, &end)
				continue
			}
			if len(fields) > 1 && fields[0] == "LOC" {
				columns = fields[2:]
			}
			if len(fields) < 2 || len(fields[0]) != 16 {
				continue
			}
			addr, _ := strconv.ParseUint(fields[0], 16, 64)
			if addr >= end {
				continue
			}
			fde, found := index.Find(addr)
			if !found || fde.Start != start || fde.End != end {
				t.Fatalf("%s: FDE at %#x is %#x-%#x, want %#x-%#x", path, addr, fde.Start, fde.End, start, end)
			}
			row, ok := fde.Row(addr)
			base, offset, _ := strings.Cut(fields[1], "+")
			agrees := row.CFA.Kind == isExpression && base == "exp" ||
				int(row.CFA.Base) == readelfColumn(base) && fmt.Sprint(row.CFA.Offset) == offset
			for i, name := range columns {
				rule := Rule{}
				if at := slices.IndexFunc(row.Saved, func(r Rule) bool { return int(r.Column) == readelfColumn(name) }); at >= 0 {
					rule = row.Saved[at]
				} else if name == "ra" {
					rule = row.Return
				} else if name[0] == 'v' || name == "x30" {
					continue
				}
				agrees = agrees && readelfRule(rule) == strings.Replace(fields[2+i], "s", "u", 1)
			}
			if rows++; !ok || !agrees {
				t.Fatalf("%s: got %+v for %v\n%s", path, row, columns, line)
			}
		}
		if rows < 10000 {
			t.Errorf("%s: compared only %d rows", path, rows)
		}
	}
}

// fdeOf gives a program the usual CIE of x86-64: the CFA is rsp+8, with the return address under it.
func fdeOf(program string) *FDE {
	return &FDE{Start: 0x1000, End: 0x2000, program: reader{data: []byte(program)},
		cie: cie{codeFactor: 1, dataFactor: -8, returnColumn: 16, program: reader{data: []byte("\x0c\x07\x08\x90\x01")}}}
}

// sampleFrame has register n at 0x8000+16n, and a stack whose every word is its address plus one.
func sampleFrame() (*Frame, *Stack) {
	frame, stack := &Frame{Known: ^uint32(0)}, &Stack{Base: 0x8000}
	for i := range uint64(Columns) {
		frame.R[i] = stack.Base + 16*i
	}
	for i := range uint64(128) {
		stack.Data = binary.LittleEndian.AppendUint64(stack.Data, stack.Base+8*i+1)
	}
	return frame, stack
}

func TestRules(t *testing.T) {
	const fp, sp, lost = 0x8060, 0x8070, 0
	for name, c := range map[string]struct {
		program string
		sp, fp  uint64
	}{
		"later rows do not count": {"\x51\x0e\x20", sp + 8, fp},
		"restore":                 {"\x86\x02\x41\xc6", sp + 8, fp},
		"restore_extended":        {"\x05\x06\x02\x06\x06", sp + 8, fp},
		"restore_state":           {"\x0e\x20\x86\x02\x0a\x0e\x08\xc6\x0b", sp + 32, sp + 16 + 1},
		"val_offset":              {"\x14\x06\x02", sp + 8, sp - 8},
		"val_offset_sf":           {"\x15\x06\x7e", sp + 8, sp + 24},
		"def_cfa_sf":              {"\x12\x06\x7c", fp + 32, fp},
		"negative offset":         {"\x2f\x06\x01", sp + 8, sp + 16 + 1},
		"register":                {"\x09\x06\x03", sp + 8, 0x8030},
		"untracked register":      {"\x09\x06\x2e", sp + 8, lost},
		"undefined":               {"\x07\x06", sp + 8, lost},
		"expression":              {"\x10\x06\x02\x23\x10", sp + 8, sp + 24 + 1},
		"val_expression":          {"\x16\x06\x02\x23\x10", sp + 8, sp + 24},
		"back from an expression": {"\x0f\x02\x77\x20\x0d\x06", fp + 8, fp},
		"a rule for sp":           {"\x09\x07\x03", 0x8030, fp},
	} {
		var caller Frame
		frame, stack := sampleFrame()
		row, ok := fdeOf(c.program).Row(0x1010)
		ok = ok && row.Apply(&x86, frame, &caller, stack)
		gotFP, known := caller.Get(x86.FP)
		if !ok || caller.R[x86.SP] != c.sp || known != (c.fp != lost) || known && gotFP != c.fp {
			t.Errorf("%s: ok %v, sp %#x, fp %#x (known %v); want %#x and %#x", name, ok, caller.R[x86.SP], gotFP, known, c.sp, c.fp)
		}
	}
	for _, program := range []string{"\x0b", "\x3f", "\x0e", "\x0f\x7f", "\x0e\xff\xff\xff\xff\x7f", strings.Repeat("\x0a", 100)} {
		if row, ok := fdeOf(program).Row(0x1010); ok {
			t.Errorf("malformed program %q gave %+v", program, row)
		}
	}
}

func TestExpressions(t *testing.T) {
	const plt = "\x77\x08\x80\x00\x3f\x1a\x3b\x2a\x33\x24\x22" // rsp + 8 + ((rip & 15) >= 11) << 3
	frame, stack := sampleFrame()
	for pc, want := range map[uint64]uint64{0x100a: 0x8078, 0x100b: 0x8080} {
		frame.R[16] = pc
		if got, ok := evaluate(plt, 0, frame, stack); !ok || got != want {
			t.Errorf("PLT at %#x: got %#x, %v; want %#x", pc, got, ok, want)
		}
	}
	for expression, want := range map[string]int64{
		"\x09\xfe": -2, "\x08\xfe": 254, "\x0b\x00\xff": -256, "\x11\x7d\x19": 3, "\x35\x33\x1c": 2, "\x35\x33\x16\x1c": -2,
		"\x11\x78\x32\x1b": -4, "\x37\x33\x1d": 1, "\x11\x78\x31\x26": -4, "\x31\x32\x33\x17": 2, "\x31\x32\x33\x17\x15\x02": 3,
		"\x76\x78\x06": 0x8059, "\x76\x00\x94\x01": 0x61, "\x92\x06\x01": 0x8061, "\x11\x7f\x30\x2d": 1,
		"\x35\x31\x28\x01\x00\x36": 5, "\x35\x30\x28\x01\x00\x36": 6,
	} {
		if got, ok := evaluate(expression, 0, frame, stack); !ok || int64(got) != want {
			t.Errorf("%q: got %d, %v; want %d", expression, int64(got), ok, want)
		}
	}
	for _, expression := range []string{"\x2f\xfd\xff", "\x2f\x10\x00", "\x30\x1b", "\x13", "\x30\x06", "\x90\x2e", strings.Repeat("\x12", 40)} {
		if got, ok := evaluate(expression, 0, frame, stack); ok {
			t.Errorf("%q gave %d", expression, got)
		}
	}
}

func TestScanAgreesWithTheSearchTable(t *testing.T) {
	f, err := objfile.Open(testenv.Library(t, "libc.so.6"))
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	frames := f.ELF.Section(".eh_frame")
	searched, scanned := ehFrame(f), scan(section{read: f.ReadAddr}, frames.Addr, frames.Size)
	if searched.count != scanned.count || scanned.count == 0 {
		t.Fatalf("%d FDEs in the table, %d by scanning", searched.count, scanned.count)
	}
	for i := range scanned.count {
		if searched.get(i) != scanned.get(i) {
			t.Fatalf("FDE %d: %x in the table, %x by scanning", i, searched.get(i), scanned.get(i))
		}
	}
}

func FuzzSection(f *testing.F) {
	contents, err := os.ReadFile(testenv.Library(f, "libdl.so.2"))
	if err != nil {
		f.Fatal(err)
	}
	file, err := objfile.Parse(bytes.NewReader(contents), int64(len(contents)), "seed")
	if err != nil {
		f.Fatal(err)
	}
	frames, _ := file.Section(".eh_frame", 1<<20)
	f.Add(frames, false)
	f.Add([]byte("\x0e\x00\x00\x00\xff\xff\xff\xff\x01\x00\x01\x78\x10\x0c\x07\x08\x90\x01"+
		"\x1e\x00\x00\x00\x00\x00\x00\x00\x00\x10\x00\x00\x00\x00\x00\x00\x20\x00\x00\x00\x00\x00\x00\x00"+
		"\x0a\x41\x10\x06\x03\x76\x00\x06\x48\x0b"), true)
	f.Fuzz(func(t *testing.T, data []byte, debug bool) {
		s := section{read: inMemory(data), debug: debug}
		for _, d := range []*directory{scan(s, 0, uint64(len(data))), searchTable(s, 0, uint64(len(data)))} {
			for i := 0; d != nil && i < min(d.count, 16); i++ {
				addr := d.get(i).start + 4
				fde, _ := d.find(addr)
				row, ok := fde.Row(addr)
				if again, _ := fde.Row(addr); !reflect.DeepEqual(row, again) || len(row.expressions) > maxExpressionBytes {
					t.Fatalf("row %+v, and then %+v", row, again)
				}
				if frame, stack := sampleFrame(); ok {
					row.Apply(&x86, frame, &Frame{}, stack)
				}
			}
		}
	})
}
