package exporter

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/pprofile"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

var update = flag.Bool("update", false, "write the golden files that are missing")

var everything = aggregate.SnapshotOptions{Blocks: true, Lifetimes: true, History: true, LiveAtExit: true}

// example has one of everything that a file can hold. The golden files were made from it.
func example() *testheap.Heap {
	h := testheap.New(aggregate.Options{Run: "example", Interval: 4096})
	h.Report = aggregate.Health{Mechanism: "session", Calls: 900, Samples: 45, Drops: map[string]uint64{"ring_full": 2}}
	server := h.Start(aggregate.ProcessInfo{PID: 10, Comm: "server", Hook: "inline", Allocator: "glibc", Labels: map[string]string{"pod": "web-0"}})
	job := h.Start(aggregate.ProcessInfo{PID: 11, Comm: "job"})
	hot := h.Start(aggregate.ProcessInfo{PID: 12, Comm: "hot", Partial: true})
	server.Free(h.Alloc(server, 1<<20, "spike"), time.Time{})
	for range 10 {
		h.Alloc(server, 8192, "leak+serve")
		h.Sample(job, aggregate.Allocation{Size: 100, Probability: 0.025}, "?")
		h.Alloc(hot, 5000, "spin")
		h.Advance(time.Second)
	}
	server.Lose(aggregate.Estimate{Bytes: 700, Objects: 7})
	job.Exit()
	return h
}

type writer func(io.Writer, *aggregate.Snapshot, ProfileOptions) error

func save(t testing.TB, h *testheap.Heap, write writer) []byte {
	t.Helper()
	var file bytes.Buffer
	health := h.Health()
	if err := write(&file, h.Snapshot(everything), ProfileOptions{Names: h, Health: &health, Details: true}); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func read(t testing.TB, file []byte) *Saved {
	t.Helper()
	saved, err := Read(bytes.NewReader(file))
	if err != nil {
		t.Fatal(err)
	}
	return saved
}

func unzipped(t testing.TB, p *profile.Profile) []byte {
	var file bytes.Buffer
	if err := p.WriteUncompressed(&file); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

// describe prints all that a profile, or with blocks a snapshot file, must keep of a snapshot.
func describe(s *aggregate.Snapshot, names Resolver, blocks bool) string {
	var text strings.Builder
	fmt.Fprintln(&text, s.Run, s.Start.Unix(), s.Time.Unix(), s.Interval, s.Delta)
	stack := func(s *aggregate.Stack) string { return fmt.Sprint(s.Label(), Functions(names, s), s.Frames[0].Offset) }
	for _, p := range s.Processes {
		if blocks {
			for _, b := range p.Blocks {
				fmt.Fprintln(&text, p.PID, p.Comm, p.Labels, b.ID, b.Size, b.Born.UnixNano(), b.Probability, stack(b.Stack))
			}
			continue
		}
		fmt.Fprintln(&text, p.ProcessInfo, p.Exited, s.PeakTime.Unix())
		for _, s := range p.Sites {
			fmt.Fprintf(&text, "%s %.0f %.0f %.0f %.0f %.0f %.0f %.0f %v\n", stack(s.Stack), s.Allocated, s.Live, s.Peak, s.ShortLived,
				s.AllocRate, s.Growth, *s.Lifetimes, s.Suspect)
		}
	}
	for _, m := range s.History {
		if !blocks {
			fmt.Fprintf(&text, "%d %.0f %.0f %s %.0f\n", m.Time.Unix(), m.Live, m.Allocated, stack(m.Stacks[1].Stack), m.Stacks[1].Live)
		}
	}
	return text.String()
}

// The golden files are never rewritten: a new format version adds its own.
func TestFilesOfEveryVersionReadBack(t *testing.T) {
	for kind, write := range map[Kind]writer{KindProfile: WriteProfile, KindSnapshot: WriteBlocks} {
		h := example()
		fresh, path := save(t, h, write), filepath.Join("testdata", fmt.Sprintf("v1-%s.pb.gz", kind))
		golden, err := os.ReadFile(path)
		if os.IsNotExist(err) && *update {
			golden, err = fresh, os.WriteFile(path, fresh, 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
		want := describe(h.Snapshot(everything), h, kind == KindSnapshot)
		for name, file := range map[string][]byte{"fresh": fresh, "golden": golden, "unzipped": unzipped(t, read(t, fresh).Profile)} {
			saved := read(t, file)
			if got := describe(saved.Snapshot, saved.Names, kind == KindSnapshot); got != want || saved.Kind != kind {
				t.Errorf("%s %s reads back as %s\n%s\nwant\n%s", name, kind, saved.Kind, got, want)
			}
			if saved.Health.Drops["ring_full"] != 2 || saved.Health.Calls != 900 {
				t.Errorf("%s %s has the health %+v", name, kind, saved.Health)
			}
		}
	}
}

func TestGoToolPprofOpensTheFiles(t *testing.T) {
	run := func(write writer, args ...string) string {
		path := filepath.Join(t.TempDir(), "heap.pb.gz")
		if err := os.WriteFile(path, save(t, example(), write), 0o644); err != nil {
			t.Fatal(err)
		}
		// Through the shell, to see complaints on the standard error too.
		printed := testenv.Run(t, "sh", append([]string{"-c", `go tool pprof -unit=B "$@" 2>&1`, "sh"}, append(args, path)...)...)
		return strings.Join(strings.Fields(printed), " ")
	}
	for _, c := range []struct{ got, want string }{
		{run(WriteProfile, "-top"), "File: app Build ID: b111d1d0 allocprof format 1 Type: inuse_space Time:"},
		{run(WriteProfile, "-top", "-tagfocus=pid=11"), "40000B 32.81% 32.81% 40000B 32.81% app+0x3"},
		{run(WriteProfile, "-top", "-alloc_space", "-tagfocus=coverage=partial"), "50000B 4.09% 4.09% 50000B 4.09% spin"},
		{run(WriteBlocks, "-top"), "81920B 100% 100% 81920B 100% leak (inline)"},
	} {
		if !strings.Contains(c.got, c.want) || !strings.HasPrefix(c.got, "File: app") && !strings.Contains(c.got, "Active filters") {
			t.Errorf("pprof printed %q, want %q and no complaint", c.got, c.want)
		}
	}
}

func TestProfileFollowsGosHeapProfile(t *testing.T) {
	h := example()
	p := read(t, save(t, h, WriteProfile)).Profile
	var types []string
	for _, sampleType := range append(p.SampleType, p.PeriodType) {
		types = append(types, sampleType.Type+"/"+sampleType.Unit)
	}
	const want = "[alloc_objects/count alloc_space/bytes inuse_objects/count inuse_space/bytes space/bytes] inuse_space 4096 0"
	if got := fmt.Sprint(types, " ", p.DefaultSampleType, " ", p.Period, p.DurationNanos); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if lost := testheap.Total(p, "alloc_space", "[lost]"); lost != 700 {
		t.Errorf("[lost] has %d bytes", lost)
	}
	addresses := map[uint64]bool{}
	for _, location := range p.Location {
		if m := location.Mapping; addresses[location.Address] || location.Address < m.Start || location.Address >= m.Limit {
			t.Errorf("address %#x is taken, or outside %+v", location.Address, m)
		}
		addresses[location.Address] = true
	}
}

func TestSnapshotObjectsAreNotBiasedByRounding(t *testing.T) {
	h := testheap.New(aggregate.Options{})
	p := h.Start(aggregate.ProcessInfo{PID: 1})
	for range 1000 {
		h.Sample(p, aggregate.Allocation{Size: 400 << 10, Probability: 1 / 1.6}, "f")
	}
	h.Sample(p, aggregate.Allocation{Size: 0, Probability: 0.5}, "empty")
	if got := testheap.Total(read(t, save(t, h, WriteBlocks)).Profile, "inuse_objects", ""); got != 1602 {
		t.Errorf("%d objects, want 1602", got)
	}
}

func TestBlocksOfSeveralStacksReadBackInOrder(t *testing.T) {
	h := testheap.New(aggregate.Options{})
	p := h.Start(aggregate.ProcessInfo{PID: 1, Comm: "app"})
	for i := range uint64(300) {
		h.Alloc(p, i<<(i%40), fmt.Sprint("f", i%7))
		h.Advance(time.Millisecond)
	}
	saved := read(t, save(t, h, WriteBlocks))
	if got, want := describe(saved.Snapshot, saved.Names, true), describe(h.Snapshot(everything), h, true); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestHostileNamesStayText(t *testing.T) {
	h := testheap.New(aggregate.Options{})
	h.Alloc(h.Start(aggregate.ProcessInfo{PID: 1, Comm: "\x1b[2J\xff"}), 1, "a\x1b]0;\nb\xfe")
	if file := unzipped(t, read(t, save(t, h, WriteProfile)).Profile); bytes.Contains(file, []byte("\x1b[")) || !bytes.Contains(file, []byte("a\\x1b]0;\\nb\ufffd")) {
		t.Errorf("names are not escaped in %q", file)
	}
}

func TestDetailsOfAnEditedProfileAreIgnored(t *testing.T) {
	p := read(t, save(t, example(), WriteProfile)).Profile
	p.Scale(2)
	saved := read(t, unzipped(t, p))
	if saved.Detailed {
		t.Fatal("the details were used")
	}
	// 800 blocks of 100 bytes, each sampled with the chance that the interval gives.
	chance := -math.Expm1(-100. / 4096)
	if got, want := saved.Snapshot.Processes[1].Sites[0].Live.Variance, 800*100*100*(1-chance)/chance; math.Abs(got/want-1) > 1e-9 {
		t.Errorf("the guessed variance is %v, want %v", got, want)
	}
}

var held []byte

func TestReadAGoHeapProfile(t *testing.T) {
	held = make([]byte, 64<<20)
	runtime.GC()
	var file bytes.Buffer
	pprof.WriteHeapProfile(&file)
	saved := read(t, file.Bytes())
	for _, site := range saved.Snapshot.Processes[0].Sites {
		if strings.HasSuffix(Functions(saved.Names, site.Stack)[0], t.Name()) && site.Live.Bytes >= float64(len(held)) && site.Stack.ID != 0 {
			return
		}
	}
	t.Errorf("no site holds this test's bytes in\n%v", saved.Profile)
}

func TestBadFilesNameTheCause(t *testing.T) {
	good := save(t, example(), WriteBlocks)
	edited := func(edit func(*profile.Profile)) []byte {
		p := read(t, good).Profile
		edit(p)
		return unzipped(t, p)
	}
	var goroutines bytes.Buffer
	pprof.Lookup("goroutine").WriteTo(&goroutines, 0)
	flipped := bytes.Clone(good)
	flipped[len(flipped)-6] ^= 1
	for want, file := range map[string][]byte{
		"is empty":               nil,
		"not a pprof file":       []byte("404 page not found\n"),
		"a profile of goroutine": goroutines.Bytes(),
		"is corrupt":             flipped,
		"upgrade allocprof":      edited(func(p *profile.Profile) { p.Comments[0] = "allocprof format 3" }),
		"header is corrupt":      edited(func(p *profile.Profile) { p.Comments[1] = "#allocprof {" }),
		"not a block":            edited(func(p *profile.Profile) { delete(p.Sample[3].NumLabel, "id") }),
	} {
		if _, err := Read(bytes.NewReader(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	for _, whole := range [][]byte{good, edited(func(*profile.Profile) {})} {
		for length := 3; length < len(whole); length++ {
			if _, err := Read(bytes.NewReader(whole[:length])); err != errTruncated {
				t.Fatalf("%d of %d bytes: got %v", length, len(whole), err)
			}
		}
	}
	if _, err := ReadFile("testdata"); err == nil || err.Error() != "read testdata: is a directory" {
		t.Errorf("a folder gives %v", err)
	}
}

func FuzzRead(f *testing.F) {
	for _, write := range []writer{WriteProfile, WriteBlocks} {
		f.Add(unzipped(f, read(f, save(f, example(), write)).Profile))
	}
	f.Add([]byte(javaText))
	f.Add([]byte("heap_v2/64\n t*: 1: 8 [0: 0]\n@ 0x11\n t*: 1: 8 [0: 0]\nMAPPED_LIBRARIES:\n10-20 r-xp 0 00:00 1 /app\n"))
	f.Add([]byte("heap profile: 1: 8 [2: 9] @ heap/2\n1: 8 [2: 9] @ 0x11\n#\t0x10\tf+0x1\tf.go:1\n# runtime.MemStats\n"))
	f.Fuzz(func(t *testing.T, file []byte) {
		saved, err := Read(bytes.NewReader(file))
		if err != nil {
			return
		}
		for _, process := range saved.Snapshot.Processes {
			for _, site := range process.Sites {
				if len(Functions(saved.Names, site.Stack)) == 0 {
					t.Error("a stack has no names")
				}
			}
		}
	})
}

func BenchmarkFileOf100000Stacks(b *testing.B) {
	h := testheap.New(aggregate.Options{})
	p := h.Start(aggregate.ProcessInfo{PID: 1, Comm: "app"})
	for i := range 100000 {
		functions := strings.Split(strings.Repeat("deep,", 15)+fmt.Sprintf("a%d,b%d", i%317, i/317), ",")
		h.Sample(p, aggregate.Allocation{Size: 100, Probability: 0.001}, functions...)
	}
	file := save(b, h, WriteProfile)
	b.Run("write", func(b *testing.B) {
		for b.Loop() {
			save(b, h, WriteProfile)
		}
	})
	b.Run("read", func(b *testing.B) {
		for b.Loop() {
			read(b, file)
		}
	})
}

func BenchmarkSnapshotOfAMillionBlocks(b *testing.B) {
	h := testheap.New(aggregate.Options{})
	p := h.Start(aggregate.ProcessInfo{PID: 1, Comm: "app"})
	for i := range 1000000 {
		h.Alloc(p, 100, fmt.Sprint("f", i%1000))
	}
	snapshot := h.Snapshot(aggregate.SnapshotOptions{Blocks: true})
	b.Run("spliced", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			WriteBlocks(io.Discard, snapshot, ProfileOptions{Names: h})
		}
	})
	b.Run("pprof", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			_, builder := newBuilder(snapshot, model.NewNamer(nil), model.Live)
			names, labels := model.NewNamer(h), map[string][]string{"comm": {"app"}, "stack_id": {"0"}}
			units, row := map[string][]string{"size": {"bytes"}, "born": {"nanoseconds"}}, &model.Row{}
			for _, block := range snapshot.Processes[0].Blocks {
				row.Site = aggregate.Site{Stack: block.Stack, Live: block.Estimate()}
				sample := builder.Add(names, row)
				sample.Label, sample.NumUnit = labels, units
				sample.NumLabel = map[string][]int64{"pid": {1}, "id": {int64(block.ID)}, "size": {int64(block.Size)}, "born": {block.Born.UnixNano()}}
			}
			p, _ := builder.Profile()
			pprofile.Write(io.Discard, p)
		}
	})
}

func TestGeneratedCodeShowsNoAddress(t *testing.T) {
	const address = 0x7f12_3456_789a
	heap := aggregate.New(aggregate.Options{})
	generated := &aggregate.File{Key: "jit:1", Path: aggregate.GeneratedCodePath}
	heap.Start(aggregate.ProcessInfo{PID: 1}).Alloc(aggregate.Allocation{Size: 1, Frames: []aggregate.Frame{{File: generated, Offset: address}}})
	p, err := Profile(heap.Snapshot(aggregate.SnapshotOptions{}), ProfileOptions{})
	if err != nil {
		t.Fatal(err)
	}
	if text := p.String(); strings.Contains(text, "7f123456") || !strings.Contains(text, "89a") || !strings.Contains(text, "[jit]+0x") {
		t.Errorf("expected only the offset in the page to remain:\n%s", text)
	}
}
