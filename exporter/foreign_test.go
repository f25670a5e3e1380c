package exporter

import (
	"bytes"
	"compress/gzip"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv"
)

// sitesAt returns the sites whose leaf ends in name.
func sitesAt(saved *Saved, name string) []aggregate.Site {
	return slices.DeleteFunc(slices.Clone(saved.Snapshot.Processes[0].Sites), func(site aggregate.Site) bool {
		return !strings.HasSuffix(Functions(saved.Names, site.Stack)[0], name)
	})
}

func TestTextFilesOfAllocators(t *testing.T) {
	for library, setting := range map[string]string{
		"libjemalloc.so.2": "MALLOC_CONF=prof:true,prof_accum:true,lg_prof_sample:0,prof_final:true,prof_prefix:",
		"libtcmalloc.so.4": "HEAPPROFILE=",
	} {
		program, folder := testenv.Build(t, "testdata/known.c", library), t.TempDir()
		testenv.Run(t, "env", setting+folder+"/app", program)
		paths, _ := filepath.Glob(folder + "/app.*.heap")
		saved, err := ReadFile(paths[0])
		if err != nil {
			t.Fatal(err)
		}
		keep, drop := sitesAt(saved, "keep"), sitesAt(saved, "drop")
		if len(keep) != 1 || len(drop) != 1 || keep[0].Live.Bytes != 8<<20 || drop[0].Live.Bytes != 0 || drop[0].Allocated.Bytes != 5<<20 {
			t.Errorf("%s gives\n%v", library, saved.Profile)
		}

		// As if the program was rebuilt since.
		os.Chtimes(paths[0], time.Time{}, time.Now().Add(-time.Hour))
		if saved, err = ReadFile(paths[0]); err != nil || len(sitesAt(saved, "keep")) > 0 || !strings.Contains(strings.Join(saved.Profile.Comments, ""), "have no names") {
			t.Errorf("%s: a newer file gave names, or nothing is said: %v", library, err)
		}
		text, _ := os.ReadFile(paths[0])
		if _, err := Read(bytes.NewReader(text[:bytes.Index(text, []byte("MAPPED"))-20])); err != errTruncated {
			t.Errorf("%s: half a file gives %v", library, err)
		}
	}
}

var heldByLine [2][]byte

func TestGoStacksThatDifferOnlyByLine(t *testing.T) {
	heldByLine[0] = make([]byte, 32<<20)
	heldByLine[1] = make([]byte, 48<<20)
	runtime.GC()
	for debug := range 2 {
		var file bytes.Buffer
		pprof.Lookup("heap").WriteTo(&file, debug)
		saved := read(t, file.Bytes())
		sites := slices.DeleteFunc(sitesAt(saved, t.Name()), func(s aggregate.Site) bool { return s.Live.Bytes < 32<<20 })
		if len(sites) != 2 || sites[0].Stack.ID == sites[1].Stack.ID {
			t.Fatalf("debug=%d gives %+v", debug, sites)
		}
		line := func(i int) int { return Lines(saved.Names, sites[i].Stack.Frames[0])[0].Line }
		if float64(line(1)-line(0))*(16<<20) != sites[1].Live.Bytes-sites[0].Live.Bytes {
			t.Errorf("debug=%d: line %d has %v, and line %d has %v", debug, line(0), sites[0].Live, line(1), sites[1].Live)
		}
	}
}

const javaText = `--- heapz 1 ---
format = java
resolution = bytes
 104857600 1 @ 0x00000001 0x00000002

 0x00000001 com.example.Cache.put (Cache.java:12)
 0x00000002 com.example.Main.main (Main.java:5)
`

func TestTextAsPeopleSaveIt(t *testing.T) {
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	w.Write([]byte(javaText))
	w.Close()
	for _, file := range []string{javaText, zipped.String(), "\ufeff" + strings.ReplaceAll(javaText, "\n", "\r\n")} {
		saved := read(t, []byte(file))
		if sites := sitesAt(saved, "Cache.put"); len(sites) != 1 || sites[0].Live.Bytes != 100<<20 || saved.Snapshot.Interval != 512<<10 {
			t.Errorf("%q gives\n%v", file, saved.Profile)
		}
	}
}

func TestADeltaKeepsWhatShrank(t *testing.T) {
	p, err := profile.ParseData([]byte(javaText))
	if err != nil {
		t.Fatal(err)
	}
	p.Scale(-1)
	p.DurationNanos = 1e9
	if sites := sitesAt(read(t, unzipped(t, p)), "Cache.put"); len(sites) != 1 || sites[0].Live != (aggregate.Estimate{Bytes: -100 << 20, Objects: -1}) {
		t.Errorf("got %+v", sites)
	}
}
