package unwind

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

const (
	sharedLibrary = `lib:\S+`
	anyFunction   = `\S+`
	// musl's _start has no size, and so no name.
	toStart = `~ (_start |\? )?end`
	toMain  = "main " + toStart
)

var scenes = map[string]string{
	"depth30":     "leaf (recurse ){25}" + toMain,
	"deep":        "leaf (recurse ){401}" + toMain,
	"too-deep":    "leaf (recurse ){511}truncated",
	"frames":      "leaf large_frame with_alloca realigned " + toMain,
	"qsort":       "leaf compare ~ sort " + toMain,
	"strdup":      `malloc \S*strdup use_libc ` + toMain,
	"fopen":       "malloc ~ use_libc " + toMain,
	"printf":      `leaf sink ~ \S*fprintf use_libc ` + toMain,
	"thread":      "leaf thread ~ end",
	"signal":      `leaf handler \S+ ~ signals ` + toMain,
	"fault":       `leaf handler \S+ fault signals ` + toMain,
	"sigaltstack": `leaf handler \S+ ~ truncated`,
	"jit":         "leaf jit enter_jit " + toMain,
	"makecontext": `leaf \S+ end`,
	"dlopen":      "malloc ~ load_plugin " + toMain,
	"plugin":      "leaf plugin load_plugin " + toMain,
	"constructor": "leaf constructor " + toStart,
	"exit":        `leaf (~ )?\S*exit quit ` + toMain,
}

func TestStacks(t *testing.T) {
	noTables := []string{"-fno-asynchronous-unwind-tables", "-fno-unwind-tables"}
	static := []string{"-static", "-DSTATIC"}
	signed := []string{"-mbranch-protection=pac-ret", "-fno-omit-frame-pointer"}
	// musl's loader has an allocator of its own, and musl has no makecontext.
	notInMusl := []string{"makecontext", "dlopen"}
	for name, variant := range map[string]struct {
		toolchain
		flags, without []string
	}{
		"glibc":                   {gcc, nil, nil},
		"clang":                   {clang, nil, nil},
		"static":                  {gcc, append(static, "-Wl,--no-eh-frame-hdr"), nil},
		"debug_frame":             {gcc, append(noTables, "-g"), nil},
		"compressed debug_frame":  {gcc, append(noTables, "-g", "-gz"), nil},
		"no tables":               {gcc, noTables, nil},
		"only frame pointers":     {gcc, append(noTables, "-fno-omit-frame-pointer"), nil},
		"musl":                    {musl, nil, notInMusl},
		"musl and frame pointers": {musl, []string{"-fno-omit-frame-pointer"}, notInMusl},
		"static musl":             {musl, slices.Concat(static, noTables), notInMusl},
		"arm64":                   {arm64, signed, nil},
		"arm64 with no tables":    {arm64, slices.Concat(noTables, signed), nil},
		"arm64 with nothing":      {arm64, noTables, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			library, without := sharedLibrary, variant.without
			if slices.Contains(variant.flags, "-static") {
				library, without = anyFunction, append(without, "dlopen", "plugin")
			}
			recordings := variant.run(t, variant.build(t, "stacks.c", variant.flags...), variant.build(t, "plugin.c", "-shared", "-fPIC"))
			u := newUnwinder(t, variant.machine)
			for scene, want := range scenes {
				if !slices.Contains(without, scene) {
					expect(t, u, recordings, scene, library, want)
				}
			}
		})
	}
}

func TestConstructorRunByTheLoader(t *testing.T) {
	library := gcc.build(t, "plugin.c", "-shared", "-fPIC")
	recordings := gcc.run(t, "LD_PRELOAD="+library, "true")
	expect(t, newUnwinder(t, hostMachine), recordings, "library-constructor", sharedLibrary, "initialise ~ end")
}

func TestStartWithoutACall(t *testing.T) {
	recordings, u := arm64.run(t, arm64.build(t, "bare.c", "-nostartfiles")), newUnwinder(t, arm64.machine)
	expect(t, u, recordings, "bare", sharedLibrary, "begin end")
	clear(recordings["bare"].stack)
	expect(t, u, recordings, "bare", sharedLibrary, "begin truncated")
}

func TestCPlusPlus(t *testing.T) {
	recordings, u := gxx.run(t, gxx.build(t, "objects.cc")), newUnwinder(t, hostMachine)
	expect(t, u, recordings, "thread", sharedLibrary, "work ~ end")
	expect(t, u, recordings, "cleanup", sharedLibrary, "guarded "+toMain)
}

func TestRust(t *testing.T) {
	program := filepath.Join(t.TempDir(), "built")
	testenv.Run(t, "rustc", "-O", "-o", program, "testdata/threads.rs", "-Clink-arg="+gcc.build(t, "plugin.c", "-c", "-fPIC"))
	recordings, u := gcc.run(t, program), newUnwinder(t, hostMachine)
	expect(t, u, recordings, "main", sharedLibrary, `work \S*threads\S*main\S* (_\S+ )+`+toMain)
	expect(t, u, recordings, "thread", sharedLibrary, `work (_\S+ )+~ end`)
}
