package symbolize

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestSeparateDebugFiles(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"-Wl,--build-id -no-pie", "-Wl,--build-id=none"} {
		program := buildStore(t, flags)
		call := callOf(t, program, "malloc")
		stripped, debug := split(t, program)
		_, otherBuild := split(t, buildStore(t, flags+" -O1"))
		places := append(objfile.BuildIDPaths(openELF(t, program).BuildID),
			"/bin/program.debug", "/bin/.debug/program.debug", "/usr/lib/debug/bin/program.debug")
		for _, place := range places {
			t.Run(flags+" "+place, func(t *testing.T) {
				s, wrongRoot, rightRoot := newSymbolizer(t), t.TempDir(), t.TempDir()
				install(t, otherBuild, wrongRoot+place)
				install(t, debug, rightRoot+place)
				wantFunctions(t, s.Resolve(add(t, s, stripped, wrongRoot), call))
				wantProblem(t, s, "not for this build")
				wantFunctions(t, s.Resolve(add(t, s, stripped, rightRoot), call), storeFrames...)
				wantProblem(t, s, "")
			})
		}
	}
}

func TestDebugFileOnHost(t *testing.T) {
	program := buildStore(t, "")
	call := callOf(t, program, "malloc")
	stripped, debug := split(t, program)
	beside := filepath.Dir(stripped)

	must(t, syscall.Mkfifo(beside+"/program.debug", 0o600))
	s := newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, stripped, ""), call))
	install(t, debug, beside+"/.debug/program.debug")
	wantFunctions(t, s.Resolve(add(t, s, stripped, ""), call), storeFrames...)
}

func TestBestCopyWinsInAnyOrder(t *testing.T) {
	program := buildStore(t, "-Wl,--build-id")
	call := callOf(t, program, "malloc")
	stripped, _ := split(t, program)

	s := newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, stripped, ""), call))
	wantProblem(t, s, "")
	wantFunctions(t, s.Resolve(add(t, s, program, ""), call), storeFrames...)
	wantFunctions(t, s.Resolve(add(t, s, stripped, ""), call), storeFrames...)

	s = newSymbolizer(t)
	key := add(t, s, program, "")
	for range 3 * maxCopies {
		add(t, s, stripped, "")
	}
	wantFunctions(t, s.Resolve(key, call), storeFrames...)
	s.Remove(key)
	wantFunctions(t, s.Resolve(key, call))
}

func TestMiniDebugInfo(t *testing.T) {
	program := buildStore(t, "")
	stripped, mini := split(t, program)
	testenv.Run(t, "objcopy", "--strip-debug", mini)
	// The second has several blocks, and asks for a dictionary of 64 MiB.
	for _, flags := range [][]string{{"-6"}, {"--block-size=1001", "--lzma2=dict=64MiB,mf=hc3"}} {
		testenv.Run(t, "xz", append(flags, "--keep", "--force", mini)...)
		packed := filepath.Join(t.TempDir(), "program")
		testenv.Run(t, "objcopy", "--add-section", ".gnu_debugdata="+mini+".xz", stripped, packed)
		s, call := newSymbolizer(t), callOf(t, program, "malloc")
		key := add(t, s, packed, "")
		wantAllocationsUnder(t, 4<<20, func() { wantFunctions(t, s.Resolve(key, call), storeSymbol...) })
		wantProblem(t, s, "")
	}
}

func TestRemoveClosesDebugFiles(t *testing.T) {
	program := buildStore(t, "")
	stripped, debug := split(t, program)
	file, s := openELF(t, stripped), newSymbolizer(t)
	var opened *os.File
	s.Add(File{Key: "k", Contents: file, Size: file.Size, Open: func(string) (_ *os.File, err error) {
		opened, err = os.Open(debug)
		return opened, err
	}})
	if opened != nil {
		t.Error("Add looked for debug files")
	}
	wantFunctions(t, s.Resolve("k", callOf(t, program, "malloc")), storeFrames...)
	s.Remove("k")
	if opened.Close() == nil {
		t.Error("the debug file is still open")
	}
}
