package retainers

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/symbolize"
)

type library struct{ allocator, file string }

// libraries are Debian's, in the order of walkers.
var libraries = []library{
	{"jemalloc", "libjemalloc.so.2"}, {"tcmalloc", "libtcmalloc_minimal.so.4"}, {"mimalloc", "libmimalloc.so.2"},
}

// preloaded keeps the dynamic linker from its cache, to which it would leave a dangling pointer.
func preloaded(t testing.TB, libraries, binary string, args ...string) *exec.Cmd {
	cmd := exec.Command(binary, args...)
	cmd.Env = []string{"LD_PRELOAD=" + libraries, "LD_LIBRARY_PATH=" + filepath.Dir(testenv.Library(t, "libm.so.6"))}
	return cmd
}

// checkClasses runs classes.c. No free block may count: libc and libstdc++ have only a few of their own.
func checkClasses(t *testing.T, cmd *exec.Cmd) {
	result := checkHolders(t, cmd)
	if others := result.Total.Objects - result.Root("g_kept").Retained.Objects - result.Root(Unreachable).Retained.Objects; others > 12 {
		t.Errorf("%.0f blocks are not the program's:\n%s", others, reportOf(result))
	}
	for _, allocator := range cmd.Args[1:] {
		i := slices.IndexFunc(result.Heaps, func(h HeapRSS) bool { return h.Allocator == allocator })
		if i < 0 || result.Heaps[i].Live == 0 || result.Heaps[i].Free == 0 || result.Heaps[i].Overhead == 0 {
			t.Errorf("%s has not all three parts of the RSS:\n%s", allocator, reportOf(result))
		}
	}
}

func TestEachAllocatorToTheByte(t *testing.T) {
	binary := testenv.Build(t, "testdata/classes.c")
	all := "libc.so.6"
	for _, l := range libraries {
		all += " " + l.file
		t.Run(l.allocator, func(t *testing.T) { checkClasses(t, preloaded(t, l.file, binary, l.allocator)) })
	}
	t.Run("together", func(t *testing.T) {
		checkClasses(t, preloaded(t, all, binary, "glibc", "jemalloc", "tcmalloc", "mimalloc"))
	})
	for _, options := range []string{"tcache:false", "retain:false,dirty_decay_ms:0", "tcache_max:1048576,slab_sizes:1-128:1"} {
		t.Run(options, func(t *testing.T) {
			cmd := preloaded(t, "libjemalloc.so.2", binary, "jemalloc")
			cmd.Env = append(cmd.Env, "MALLOC_CONF="+options)
			checkClasses(t, cmd)
		})
	}
}

// The program keeps the one symbol that names its root.
func TestStrippedJemallocThatIsLinkedIn(t *testing.T) {
	binary := compile(t, "classes", "-Wl,-u,mallocx", "-l:libjemalloc_pic.a", "-lm", "-Wl,--exclude-libs,ALL", "-Wl,--as-needed", "-lstdc++")
	testenv.Run(t, "strip", "--keep-symbol=g_kept", binary)
	checkClasses(t, exec.Command(binary, "jemalloc"))
}

// Any tree of files under build/allocators is searched, so a link to one adds a version to try.
func TestOtherAllocatorVersions(t *testing.T) {
	roots, _ := filepath.Glob("../../../build/allocators/*")
	if len(roots) == 0 {
		testenv.Missing(t, "mimalloc 3 under build/allocators")
	}
	binary := testenv.Build(t, "testdata/classes.c")
	for _, root := range roots {
		root, _ := filepath.Abs(root)
		paths := strings.Fields(testenv.Run(t, "find", root+"/", "-type", "f", "-regex", `.*/lib\(jemalloc\|tcmalloc_minimal\|mimalloc\)\.so\..*`))
		if len(paths) == 0 {
			t.Errorf("%s has no allocator", root)
		}
		for _, path := range paths {
			name := filepath.Base(path)
			t.Run(filepath.Base(root)+"/"+name, func(t *testing.T) {
				checkClasses(t, preloaded(t, path, binary, name[len("lib"):len("libjemalloc")]))
			})
		}
	}
}

func TestDoubleFreeIsAnErrorThatNamesTheVersion(t *testing.T) {
	testenv.Root(t)
	binary := testenv.Build(t, "testdata/corrupt.c", "-Wno-array-bounds")
	for _, l := range libraries {
		program := testenv.StartProgram(t, preloaded(t, l.file, binary, "twice"))
		program.Advance("corrupt")
		_, err := tryAnalyze(t, program.Process.Pid, Options{})
		if !errors.Is(err, heapwalk.ErrInvalid) || !regexp.MustCompile(l.allocator+`( in libmimalloc.so.| )\d+\.\d+`).MatchString(err.Error()) {
			t.Errorf("%s: got %v", l.allocator, err)
		}
		if absoluteAddress.MatchString(fmt.Sprint(err)) {
			t.Errorf("%s: the error has an address: %v", l.allocator, err)
		}
		// Samples do not depend on the allocator's records.
		if result := mustAnalyze(t, program.Process.Pid, Options{Tracked: func() []aggregate.Block { return nil }}); !result.Partial {
			t.Errorf("%s, with samples:\n%s", l.allocator, reportOf(result))
		}
	}
}

func TestRedisThatWasFilledBefore(t *testing.T) {
	testenv.Root(t)
	const keys = 50_000
	socket := filepath.Join(t.TempDir(), "socket")
	server := exec.Command(testenv.Tool(t, "redis-server"), "--port", "0", "--unixsocket", socket, "--save", "", "--enable-debug-command", "yes")
	testenv.Start(t, server)
	testenv.Eventually(t, "Redis to listen", func() bool { return exec.Command("redis-cli", "-s", socket, "ping").Run() == nil })
	testenv.Run(t, "redis-cli", "-s", socket, "debug", "populate", strconv.Itoa(keys), "key", "500")
	var used float64
	_, info, _ := strings.Cut(testenv.Run(t, "redis-cli", "-s", socket, "info", "memory"), "used_memory:")
	fmt.Sscan(info, &used)

	result := mustAnalyze(t, server.Process.Pid, Options{})
	first := result.Roots[0]
	if math.Abs(result.Total.Bytes/used-1) > 0.05 || result.Root(Unreachable).Retained.Bytes > 0.001*used ||
		!strings.Contains(first.Name, "server") || first.Retained.Objects < 3*keys || first.Retained.Bytes < 0.9*used {
		t.Errorf("want about %.0f bytes, with the keyspace first:\n%s", used, reportOf(result))
	}
}

func TestThreadsInsideMalloc(t *testing.T) {
	testenv.Root(t)
	binary := testenv.Build(t, "testdata/busy.c")
	for _, l := range append(libraries, library{glibc, ""}) {
		t.Run(l.allocator, func(t *testing.T) {
			program := testenv.StartProgram(t, preloaded(t, l.file, binary))
			rounds := 4
			if l.allocator == glibc {
				rounds = 10
			}
			for range rounds {
				result := mustAnalyze(t, program.Process.Pid, Options{})
				if lost := result.Root(Unreachable).Retained; lost.Objects > 0 && !isTcmallocsLeak(result, lost) && len(result.Notes) == 0 {
					t.Fatalf("no block is lost, and nothing casts doubt:\n%s", reportOf(result))
				}
			}
			program.Advance("alive")
		})
	}
}

// Older versions of tcmalloc lose their first MallocExtension.
func isTcmallocsLeak(result *Result, lost Amount) bool {
	return strings.Contains(result.Allocator, "tcmalloc") && lost == Amount{Objects: 1, Bytes: 8}
}

// Whatever word of an allocator's is damaged, the walk ends, and its blocks do not overlap.
func TestRandomDamage(t *testing.T) {
	classes := testenv.Build(t, "testdata/classes.c")
	for i, walker := range walkers {
		t.Run(walker.name, func(t *testing.T) {
			testenv.Root(t)
			var cmd *exec.Cmd
			rounds := 250
			if walker.name == glibc {
				cmd = exec.Command(testenv.Build(t, "testdata/holders.c"), "no-brk")
			} else {
				cmd, rounds = preloaded(t, libraries[i].file, classes, walker.name), 60
			}
			h, files := capture(t, testenv.StartProgram(t, cmd).Process.Pid)
			var records []*uint64
			for _, owned := range h.owned {
				parts := owned.Without(h.blocks)
				if walker.name == glibc { // else nearly all would be sizes of chunks
					parts = []span{{Start: owned.Start, End: min(owned.End, owned.Start+4096)}}
				}
				for _, part := range parts {
					for _, words := range h.image.Pieces(part) {
						for i, word := range words {
							if word != 0 {
								records = append(records, &words[i])
							}
						}
					}
				}
			}
			random, refused := rand.New(rand.NewPCG(3, 4)), 0
			for range rounds {
				word := records[random.IntN(len(records))]
				saved := *word
				*word = []uint64{0, ^uint64(0), -saved, saved ^ 1<<random.IntN(64), *records[random.IntN(len(records))]}[random.IntN(5)]
				if walked, err := walker.walk(newWalkedProcess(h.moment, files)); err != nil {
					refused++
				} else {
					for i, block := range walked.Blocks {
						if block.End <= block.Start || i > 0 && block.Start < walked.Blocks[i-1].End {
							t.Fatalf("block %#x is out of order after %#x became %#x", block, saved, *word)
						}
					}
				}
				*word = saved
			}
			if refused == 0 {
				t.Error("no damage was noticed")
			}
		})
	}
}

func capture(t *testing.T, pid int) (*heap, *modules) {
	p, err := proc.Open(pid)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	files, err := newModules(p, symbolize.Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(files.close)
	h, err := captureHeap(t.Context(), p, files, Options{MaxPause: time.Minute}, &Result{})
	if err != nil {
		t.Fatal(err)
	}
	return h, files
}
