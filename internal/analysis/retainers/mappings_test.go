package retainers

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

// Of testdata/mappings.c.
const (
	mappedBlockCount = 30
	sparseSizeMiB    = "16384"
)

func createTmpfsDirectory(t *testing.T) string {
	directory, err := os.MkdirTemp("/dev/shm", "allocprof-test-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(directory) })
	return directory
}

func checkOnlyTheLeakIsUnreachable(t *testing.T, result *Result, root string) {
	t.Helper()
	if result.Root(root).Retained.Objects != mappedBlockCount || result.Root(Unreachable).Retained.Objects != 1 || len(result.Notes) > 0 {
		t.Errorf("expected %d blocks under %s, one unreachable, and no note:\n%s", mappedBlockCount, root, reportOf(result))
	}
}

func readSharedRSS(t *testing.T, pid int) string {
	smaps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprint(regexp.MustCompile(`(?m)^\S+ rw-s (?:.*\n)+?Rss:.*`).FindAllString(string(smaps), -1))
}

func TestSharedMemoryIsARootAndIsNotFaultedIn(t *testing.T) {
	testenv.Root(t)
	binary := testenv.Build(t, "testdata/mappings.c")
	for kind, root := range map[string]string{
		"anonymous": "[anonymous memory]", "sysv": "[data of SYSV00000000]", "file": "[data of pointers]", "heap": "[data of memfd:heap]",
	} {
		for _, state := range []string{"resident", "unmapped"} {
			t.Run(kind+"/"+state, func(t *testing.T) {
				pid := start(t, binary, kind, sparseSizeMiB, state, filepath.Join(createTmpfsDirectory(t), "pointers")).Process.Pid
				before := readSharedRSS(t, pid)
				checkOnlyTheLeakIsUnreachable(t, mustAnalyze(t, pid, Options{}), root)
				if after := readSharedRSS(t, pid); after != before || !strings.Contains(before, "Rss:") {
					t.Errorf("the shared mappings were\n%s\nand are\n%s", before, after)
				}
			})
		}
	}
}

func TestProtectedMemoryIsARoot(t *testing.T) {
	pid := start(t, testenv.Build(t, "testdata/mappings.c"), "protected", "1", "resident").Process.Pid
	checkOnlyTheLeakIsUnreachable(t, mustAnalyze(t, pid, Options{}), "[anonymous memory]")
}

func TestViewsOfOneFileAreCopiedOnce(t *testing.T) {
	p, err := proc.Open(start(t, testenv.Build(t, "testdata/mappings.c"), "heap", sparseSizeMiB, "resident").Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	pauser, err := newPauser(p, Options{MaxPause: DefaultMaxPause}, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer pauser.buffer.Close()
	image, err := pauser.buffer.Copy(t.Context(), p, func(string) {})
	if err != nil {
		t.Fatal(err)
	}
	var copiedBytes uint64
	for _, run := range image.Runs {
		if image.MappingAt(run.Start).Shared {
			copiedBytes += 8 * uint64(len(run.Words))
		}
	}
	if copiedBytes != memimage.PageSize {
		t.Errorf("%d bytes were copied of a memfd that has one page", copiedBytes)
	}
}

func TestUnreadMappingIsNoted(t *testing.T) {
	testenv.Root(t)
	binary := testenv.Build(t, "testdata/mappings.c")
	t.Run("device", func(t *testing.T) {
		report := reportOf(mustAnalyze(t, start(t, binary, "device", "1", "resident").Process.Pid, Options{}))
		if !strings.Contains(report, "[perf_event], was not read, because it belongs to a device") {
			t.Error(report)
		}
	})
	t.Run("file that is not in tmpfs", func(t *testing.T) {
		// The temporary directory may be a tmpfs. ramfs is treated like a disk's filesystem.
		directory := t.TempDir()
		const script = `mount -t ramfs none "$0" && exec "$1" file 1 "$2" "$0/pointers"`
		analyze := func(state string) *Result {
			return mustAnalyze(t, start(t, testenv.Tool(t, "unshare"), "--mount", "sh", "-c", script, directory, binary, state).Process.Pid, Options{})
		}
		checkOnlyTheLeakIsUnreachable(t, analyze("resident"), "[data of pointers]")
		if report := reportOf(analyze("unmapped")); !strings.Contains(report, "/pointers, was not read, because it is not resident") {
			t.Error(report)
		}
	})
	t.Run("shared memory that cannot be opened", func(t *testing.T) {
		pid := start(t, binary, "anonymous", "1", "unmapped").Process.Pid
		// map_files needs one of these. The thread ends with the subtest, since it stays locked.
		runtime.LockOSThread()
		header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		unix.Capget(&header, &sets[0])
		sets[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
		sets[1].Effective &^= 1 << (unix.CAP_CHECKPOINT_RESTORE - 32)
		if err := unix.Capset(&header, &sets[0]); err != nil {
			t.Fatal(err)
		}
		result := mustAnalyze(t, pid, Options{})
		if result.Root(HolderUnknown).Retained.Objects != mappedBlockCount+1 || !strings.Contains(reportOf(result), "CAP_CHECKPOINT_RESTORE") {
			t.Error(reportOf(result))
		}
	})
}

func TestHookRingIsNoRoot(t *testing.T) {
	result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/mappings.c"), ring.Name, "1", "resident").Process.Pid, Options{})
	if result.Root(Unreachable).Retained.Objects != mappedBlockCount+1 {
		t.Errorf("expected every block to be unreachable:\n%s", reportOf(result))
	}
}

func TestTcmallocMemfs(t *testing.T) {
	testenv.Root(t)
	cmd := preloaded(t, "libtcmalloc_minimal.so.4", testenv.Build(t, "testdata/classes.c"), "tcmalloc")
	cmd.Env = append(cmd.Env, "TCMALLOC_MEMFS_MALLOC_PATH="+filepath.Join(createTmpfsDirectory(t), "memfs"))
	checkClasses(t, cmd)
	if !strings.Contains(readSharedRSS(t, cmd.Process.Pid), "memfs") {
		t.Error("tcmalloc has mapped no file")
	}
}

func TestSharedMemoryInACore(t *testing.T) {
	binary := testenv.Build(t, "testdata/mappings.c")
	for _, c := range []struct{ kind, filter, root string }{
		{"sysv", "0x33", "[data of SYSV00000000]"}, {"heap", "0x33", "[data of memfd:heap]"}, {"file", "0x3b", "[data of pointers]"},
		{"sysv", "0x31", ""}, {"heap", "0x31", ""}, {"file", "0x33", ""},
	} {
		t.Run(c.kind+"/"+c.filter, func(t *testing.T) {
			t.Parallel()
			pid, crash := startToCrash(t, binary, c.kind, "1", "resident", filepath.Join(createTmpfsDirectory(t), "pointers"))
			if err := os.WriteFile(fmt.Sprintf("/proc/%d/coredump_filter", pid), []byte(c.filter), 0); err != nil {
				t.Fatal(err)
			}
			for _, path := range []string{gcore(t, pid), crash()} {
				result := mustAnalyzeCore(t, path, "")
				if c.root != "" {
					checkOnlyTheLeakIsUnreachable(t, result, c.root)
				} else if result.Root(Unreachable).Retained.Objects > 0 || len(result.Notes) == 0 {
					t.Errorf("expected a note, and no unreachable block:\n%s", reportOf(result))
				}
			}
		})
	}
}

func TestUnnamedGlobalIsRelativeToItsFileWithoutPIE(t *testing.T) {
	result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/shared.c", "-s", "-no-pie"), "nothing").Process.Pid, Options{})
	// The program is loaded at 0x400000, and is smaller than 1 MiB.
	if report := reportOf(result); !strings.Contains(report, "shared+0x") || absoluteAddress.MatchString(report) {
		t.Error(report)
	}
}

var absoluteAddress = regexp.MustCompile(`0x[0-9a-f]{6,}|\d{9,}`)
