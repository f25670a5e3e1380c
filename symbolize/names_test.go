package symbolize

import (
	"debug/elf"
	"strconv"
	"strings"
	"testing"
)

var readableNames = map[string]string{
	"malloc":                             "malloc",
	"parse.constprop.0.isra.0.cold":      "parse",
	"parse.part.12":                      "parse",
	"parse.__uniq.1234.llvm.5678":        "parse",
	"runtime.main":                       "runtime.main",
	".cold":                              ".cold",
	"_Znwm":                              "operator new",
	"_Zbroken":                           "_Zbroken",
	"_ZN4shop4Cart3addB5cxx11EPKcm.cold": "shop::Cart::add",
	"_ZN4shop4makeIiEEPT_m.isra.0":       "shop::make<int>",
	"_ZZN4shop4openEiENKUliE_clEi":       "shop::open()::{lambda(int)#1}::operator()",
	"_ZTVN4shop4CartE":                   "vtable for shop::Cart",
	"_RNvNtCs1234_5depot4yard7deliver":   "depot::yard::deliver",
	"_ZN5depot4yard7deliver17h0123456789abcdefE.llvm.42":  "depot::yard::deliver",
	"_ZN3BoxI200" + strings.Repeat("T", 200) + "E4wrapEv": "Box::wrap",

	"_ZN4shop4makeIJEEEvv": "shop::make<>",
	"_ZN3std28__rust_begin_short_backtrace17h0123456789abcdefE": "std::__rust_begin_short_backtrace",
	"_ZN13_$LT$Yard$GT$5_load17h0123456789abcdefE":              "<Yard>::_load",
	"_RINvC5depot4loadlE":                                             "depot::load::<i32>",
	"_RINvC5depot4load" + longRustType + "E":                          "depot::load",
	"_RNvMC5depotINtC5depot3Box" + longRustType + "E3new":             "<depot::Box>::new",
	"_RNvMC5depotDINtC4core2Fn" + longRustType + "Ep6OutputlEL_4call": "<dyn core::Fn<Output = i32>>::call",
}

var longRustType = "NtC5depot200" + strings.Repeat("T", 200)

func TestReadableNames(t *testing.T) {
	for symbol, want := range readableNames {
		if got := readable(symbol); got != want {
			t.Errorf("%s: got %q, want %q", symbol, got, want)
		}
	}
	long := "<" + strings.Repeat("T", shortNameBytes) + ">"
	if got := qualified([]string{"Box" + long, "<lambda()>", "operator<< " + long}); got != "Box::<lambda()>::operator<<" {
		t.Errorf("got %q", got)
	}
}

// Each template argument names the one before it twice, so that the whole name doubles 80 times.
func TestNameThatExplodes(t *testing.T) {
	var arguments strings.Builder
	for i := range int64(80) {
		previous := "S" + strings.ToUpper(strconv.FormatInt(i+1, 36)) + "_"
		arguments.WriteString("S0_I" + previous + previous + "E")
	}
	for symbol, want := range map[string]string{
		"_Z1fI1PIiE" + arguments.String() + "Evv":           "f",
		"_ZZ1fI1PIiE" + arguments.String() + "EvT_E1x":      "f()::x",
		"_ZZ1fI1PIiE" + arguments.String() + "EvDpS28_E1x":  "f()::x",
		"_ZThn8_1fI1PIiE" + arguments.String() + "EvDpS28_": "non-virtual thunk to ",
	} {
		if got := readable(symbol); !strings.HasPrefix(got, want) || len(got) > maxNameBytes {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

// The same in Rust's v0 scheme, whose back references are offsets in base 62.
func TestRustNameThatExplodes(t *testing.T) {
	const digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	symbol := "INvC1a1fTllE"
	for previous := strings.Index(symbol, "T"); len(symbol) < 1000; {
		reference := "B" + string([]byte{digits[(previous-1)/62], digits[(previous-1)%62]}) + "_"
		previous = len(symbol)
		symbol += "T" + reference + reference + "E"
	}
	if got := readable("_R" + symbol + "E"); !strings.HasPrefix(got, "a::f") || len(got) > shortNameBytes {
		t.Errorf("got %q", got)
	}
}

func FuzzReadable(f *testing.F) {
	for symbol := range readableNames {
		f.Add(symbol)
	}
	f.Fuzz(func(t *testing.T, symbol string) {
		if name := readable(symbol); len(name) > maxNameBytes {
			t.Errorf("%d bytes", len(name))
		}
	})
}

func addressOf(t *testing.T, program string, table elf.SectionType, name string) uint64 {
	t.Helper()
	for symbol := range openELF(t, program).Symbols(table) {
		if string(symbol.Name) == name {
			return symbol.Addr
		}
	}
	t.Fatalf("%s has no %s", program, name)
	return 0
}

func TestAliasesGiveThePublicName(t *testing.T) {
	libc, _ := libcWithDebugFile(t)
	s := newSymbolizer(t)
	key := add(t, s, libc, "")
	for _, name := range []string{"malloc", "free", "strdup", "fopen", "__libc_start_main", "getdelim"} {
		offset, _ := openELF(t, libc).Offset(addressOf(t, libc, elf.SHT_DYNSYM, name))
		lines := s.Resolve(key, offset)
		wantFunctions(t, lines[max(len(lines)-1, 0):], name)
	}
}

func TestStrippedFunctionIsNotNamedAfterItsNeighbour(t *testing.T) {
	program := buildStore(t, "-rdynamic")
	stripped, _ := split(t, program)
	s := newSymbolizer(t)
	key := add(t, s, stripped, "")
	exported, _ := openELF(t, program).Offset(addressOf(t, program, elf.SHT_SYMTAB, "__store_put"))
	wantFunctions(t, s.Resolve(key, exported), "store_put")
	wantFunctions(t, s.Resolve(key, callOf(t, program, "malloc")))
	wantFunctions(t, s.Resolve(key, 1<<40))
	wantFunctions(t, s.Resolve("unknown", exported))
}

func TestResolveData(t *testing.T) {
	program := build(t, "shop.cc", "g++ -O1 -g1")
	stripped, debug := split(t, program)
	install(t, debug, stripped+".debug")
	s := newSymbolizer(t)
	key := add(t, s, stripped, "")
	for _, c := range []struct {
		symbol string
		offset uint64
		want   string
	}{
		{"_ZN4shop5cartsE", 31, "shop::carts"},
		{"_ZN4shop5cartsE", 32, ""},
		{"_ZTVN4shop4CartE", 16, "vtable for shop::Cart"},
		{"main", 0, ""},
	} {
		name, ok := s.ResolveData(key, addressOf(t, program, elf.SHT_SYMTAB, c.symbol)+c.offset)
		if name != c.want || ok != (c.want != "") {
			t.Errorf("%s+%d: got %q, %v, want %q", c.symbol, c.offset, name, ok, c.want)
		}
	}
}
