package symbolize

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

func TestUnknownGoLayoutIsAProblem(t *testing.T) {
	const firstWord, lastWord = 38, 43 // the range of moduledata that has gofunc in any version
	original := openELF(t, "/proc/self/exe")
	offset, _ := original.Offset(uint64(reflect.ValueOf(withoutShapes).Pointer()))
	const expected = "github.com/allocprof/allocprof/symbolize.withoutShapes"

	s := newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, "/proc/self/exe", ""), offset), expected)
	wantProblem(t, s, "")

	image, err := os.ReadFile("/proc/self/exe")
	must(t, err)
	moduledata := image[original.ELF.Section(".go.module").Offset:]
	clear(moduledata[8*firstWord : 8*(lastWord+1)])
	path := filepath.Join(t.TempDir(), "program")
	must(t, os.WriteFile(path, image, 0o600))

	s = newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, path, ""), offset), expected)
	wantProblem(t, s, "matches no layout")
	wantEffect(t, s, "Go function table")
}
