package retainers

import (
	"bytes"
	"debug/elf"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// blocksByName counts the blocks of each name in groups and below.
func blocksByName(counts map[string]float64, groups []*Group) map[string]float64 {
	for _, g := range groups {
		counts[g.Name] += g.Own.Objects
		blocksByName(counts, g.Holds)
	}
	return counts
}

// checkNames wants so many blocks of each name under a root, and with exact, no others.
func checkNames(t *testing.T, result *Result, root string, exact bool, want map[string]float64) {
	t.Helper()
	got := blocksByName(map[string]float64{}, result.Root(root).Holds)
	for name, blocks := range got {
		if _, wanted := want[name]; exact && !wanted {
			t.Errorf("%s has %v blocks named %q", root, blocks, name)
		}
	}
	for name, blocks := range want {
		// A negative count stands for any: the library chooses how many blocks a container has.
		if got[name] != blocks && !(blocks < 0 && got[name] > 0) {
			t.Errorf("%s has %v blocks named %q, want %v", root, got[name], name, blocks)
		}
	}
	if t.Failed() || len(result.Notes) > 0 {
		t.Errorf("report:\n%s", reportOf(result))
	}
}

func buildWith(t *testing.T, source, command string) string {
	words := strings.Fields(command)
	testenv.Tool(t, words[0])
	binary := filepath.Join(t.TempDir(), "types")
	testenv.Run(t, words[0], append(words[1:], "-g", "-o", binary, "testdata/"+source)...)
	return binary
}

func TestTypesOfC(t *testing.T) {
	for _, command := range []string{"gcc -O2", "gcc -O2 -gdwarf-2 -gz", "clang-19 -O2 -w", "dwz"} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			binary := buildWith(t, "types.c", strings.Replace(command, "dwz", "gcc -O2", 1))
			if command == "dwz" {
				testenv.Tool(t, "dwz")
				testenv.Run(t, "dwz", "-m", binary+".common", binary, testenv.Copy(t, binary, t.TempDir()))
			}
			result := mustAnalyze(t, start(t, binary).Process.Pid, Options{})
			checkNames(t, result, "g_server", true, map[string]float64{
				"pending.head: entry": 100, "shards: shard[]": 1, "shard.buckets: entry*[]": 4, "entry": 80,
				"entry.key: char[]": 180, "entry.value: 2-4 KiB block": 180, "inbox: message": 20, "message.parts: char[]": 210,
				"dog: dog": 1, "animal.name: char[]": 1, "dog.collar: char[]": 1, "handle: hidden": 1,
				// Two types claim the first, and a union does not say which is in use.
				"circle: 40 B block": 1, "either: 40 B block": 1,
			})
			if path := pathTo(result.Roots, "circle.label: char[]"); len(path) != 3 || !strings.HasPrefix(path[0].Name, "[TLS") || path[1].Name != "circle" {
				t.Errorf("the thread-local variable has no type:\n%s", reportOf(result))
			}
		})
	}
}

func TestTypesOfCxx(t *testing.T) {
	for _, command := range []string{"g++ -O0", "clang++-19 -O0 -w -std=c++17", "clang++-19 -O0 -w -std=c++17 -stdlib=libc++"} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			result := mustAnalyze(t, start(t, buildWith(t, "types.cc", command)).Process.Pid, Options{})
			checkNames(t, result, "g_store", true, map[string]float64{
				"shop::Store": 1, "Part.name: std::string": 808, "Bundle.part.name: std::string": 100,
				"Store.vector: std::vector<shop::Part>": 1, "Store.optional: std::vector<shop::Part>": 1, "Store.variant: std::vector<shop::Part>": 1,
				"Store.unique: std::vector<std::unique_ptr<shop::Item>>": 1, "shop::Bundle<unsigned long>": 50,
				"Store.shared: std::vector<std::shared_ptr<shop::Part>>": 1, "shop::Part": 50,
				"Store.derived: std::vector<std::shared_ptr<shop::Item>>": 1, "shop::Bundle<short>": 50,
				"Store.separate: shop::Part": 1, "Store.separate: std::shared_ptr<shop::Part>": 1,
				"Store.map: std::map<int, shop::Part>": 50, "Store.set: std::set<std::string>": 50, "std::string": 50,
				"Store.hash: std::unordered_map<std::string, shop::Part>": 51, "key: std::string": 50,
				"Store.list: std::list<shop::Part>": 50, "Store.forward: std::forward_list<shop::Part>": 50,
				"Store.deque: std::deque<shop::Part>": -1,
			})
			if path := pathTo(result.Roots, "shop::Bundle<char>"); path == nil || pathTo(path[len(path)-1].Holds, "Bundle.part.name: std::string") == nil {
				t.Errorf("the vtable does not lead to the fields:\n%s", reportOf(result))
			}
		})
	}
}

func TestTypesOfRust(t *testing.T) {
	t.Parallel()
	result := mustAnalyze(t, start(t, buildWith(t, "types.rs", "rustc")).Process.Pid, Options{})
	checkNames(t, result, "STORE", true, map[string]float64{
		"types::Store": 1, "Part.name: String": 357, "Bundle.part.name: String": 100, "types::Bundle": 100,
		"Store.vector: Vec<types::Part>": 1, "Store.slice: types::Part[]": 1, "Store.deque: VecDeque<types::Part>": 1,
		"Store.boxed: Vec<Box<dyn types::Item>>": 1, "Store.dynamic: Vec<Arc<dyn types::Item>>": 1,
		"Store.shared: Vec<Arc<types::Part>>": 1, "types::Part": 50,
		"Store.hash: HashMap<String, types::Part>": 1, "key: String": 50, "Store.set: HashSet<String>": 1, "String": 50,
		"Store.tree: BTreeMap<u32, types::Part>": -1, "Store.list: types::Link": 50, "Link.part.name: String": 50,
		"Store.values: Vec<types::Value>": 1, "Value.Text: String": 50, "Value.Parts: Vec<types::Part>": 50,
	})
	if all := blocksByName(map[string]float64{}, result.Roots); all["types::Local<1>"] != 1 || all["types::Local<2>"] != 1 || all["Local.note: String"] != 2 {
		t.Errorf("the vtables do not lead to the objects: %v", all)
	}
}

func TestContentsAreDescribedAndNeverShown(t *testing.T) {
	result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/types.c", "-g0")).Process.Pid, Options{})
	report := reportOf(result)
	for _, want := range []string{"128-256 B block, mostly text", "2-4 KiB block, mostly zeros", "40 B block, mostly pointers"} {
		if !strings.Contains(report, want) {
			t.Errorf("no %q:\n%s", want, report)
		}
	}
	if strings.Contains(report, "SECRET") {
		t.Errorf("the report has the process's data:\n%s", report)
	}
}

// Whatever byte of the debug information is damaged, every block is still counted.
func TestDamagedDWARF(t *testing.T) {
	t.Parallel()
	binary := testenv.Build(t, "testdata/types.c")
	want := mustAnalyze(t, start(t, binary).Process.Pid, Options{}).Root("g_server").Retained
	contents, err := os.ReadFile(binary)
	if err != nil {
		t.Fatal(err)
	}
	for seed, damaged := range damageSection(t, contents, ".debug_info", 25) {
		path := filepath.Join(t.TempDir(), "types")
		if err := os.WriteFile(path, damaged, 0o700); err != nil {
			t.Fatal(err)
		}
		if got := mustAnalyze(t, start(t, path).Process.Pid, Options{}).Root("g_server").Retained; got != want {
			t.Errorf("with seed %d, g_server retains %v, not %v", seed, got, want)
		}
	}
}

func damageSection(t *testing.T, file []byte, name string, copies int) (damaged [][]byte) {
	parsed, err := elf.NewFile(bytes.NewReader(file))
	if err != nil {
		t.Fatal(err)
	}
	section := parsed.Section(name)
	for seed := range copies {
		random, contents := rand.New(rand.NewPCG(uint64(seed), 1)), bytes.Clone(file)
		for range 1 + seed%8 {
			contents[section.Offset+random.Uint64N(section.Size/2)] = byte(random.Uint32())
		}
		damaged = append(damaged, contents)
	}
	return damaged
}
