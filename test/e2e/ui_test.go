package e2e

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

const (
	hostileComm = "<u>\x1b[2J<i>"
	// What the page must hold none of: the elements that the hostile names spell.
	injected = `document.querySelectorAll("img, u, i").length`

	firstRow    = "#table tbody tr:first-child"
	flameLabels = "#flame .d3-flame-graph-label"
)

// startLeaky runs the README's example, under a hostile name and with one for read_body.
func startLeaky(t *testing.T) (pid int) {
	t.Helper()
	built := testenv.Build(t, "../../docs/examples/leaky.c")
	renamed := filepath.Join(filepath.Dir(built), hostileComm)
	testenv.Run(t, "objcopy", "--strip-debug", "--redefine-sym", "read_body="+reporttest.Hostile, built, renamed)
	leaky := exec.Command(renamed, "300")
	testenv.Start(t, leaky)
	testenv.Eventually(t, "leaky to load libc", func() bool {
		maps, _ := os.ReadFile("/proc/" + strconv.Itoa(leaky.Process.Pid) + "/maps")
		return strings.Contains(string(maps), "[heap]")
	})
	return leaky.Process.Pid
}

func TestPageFindsARealLeak(t *testing.T) {
	b := openBrowser(t)
	pid := startLeaky(t)
	s := attach(t, pid, "-interval", "64k")
	b.visit("http://" + s.address + "/")

	b.await("#subject", human.Text(hostileComm))
	b.await("#notices .suspect", "open_session")
	b.await(firstRow, "open_session")
	b.await("#timeline .legend", "open_session")
	b.click("#pause")
	b.await("#pause", "Frozen")

	b.click("#measure-short_lived")
	b.await("#table", human.Text(reporttest.Hostile))
	b.await(flameLabels, human.Text(reporttest.Hostile))
	b.click("#tab-processes")
	b.await("#processes", strconv.Itoa(pid)+human.Text(hostileComm)+"glibcuprobe")
	if n := evaluate[int](b, injected); n != 0 {
		t.Errorf("the target's names made %d elements", n)
	}
	b.click("#tab-sampler")
	b.await("#sampler", "interval 64 KiB")

	if folded := string(get(t, s.address, "/api/folded")); !strings.Contains(folded, ";main;handle_request;open_session ") {
		t.Errorf("the folded stacks lack the leak:\n%s", folded)
	}

	// The same from the saved file, as one page with no server.
	b.visit("about:blank")
	s.stop()
	page := filepath.Join(s.folder, "report.html")
	testenv.Run(t, allocprof(t), "view", "-o", page, filepath.Join(s.folder, "heap.pb.gz"))
	b.visit("file://" + page + "#measure=allocated")
	b.await("#notices .suspect", "open_session")
	b.await("#table", human.Text(reporttest.Hostile))
	if n := evaluate[int](b, injected); n != 0 {
		t.Errorf("the target's names made %d elements in the report", n)
	}
}

func TestPageListsAHostsProcesses(t *testing.T) {
	b, address := openBrowser(t), testenv.FreeAddress(t)
	leaky := filepath.Join(t.TempDir(), "leaky")
	testenv.Run(t, "gcc", "-O2", "-o", leaky, "../../docs/examples/leaky.c")
	host, _ := privateHost(t, "cp /leaky /second; leaky 300 & second 300 & allocprof -all -budget none -listen "+address, leaky)
	testenv.Start(t, host)
	testenv.Eventually(t, "allocprof to listen", func() bool {
		connection, err := net.Dial("tcp", address)
		return err == nil && connection.Close() == nil
	})
	b.visit("http://" + address + "/#tab=processes")
	b.await("#processes", "leakyglibcuprobe")
	b.await("#processes", "secondglibcuprobe")
	b.await("#processes", "%profiled")
	b.click("#tab-profile")
	b.await(firstRow+" .process", "2 processes")
}

func TestPageShowsRetainers(t *testing.T) {
	b := openBrowser(t)
	file := filepath.Join(t.TempDir(), "retainers.pb.gz")
	text := invoke(t, "retainers", "-p", strconv.Itoa(startLeaky(t)), "-d", "1s", "-interval", "64k", "-o", file).stdout
	b.visit(view(t, file))
	b.await("#flame-title", "Retained")
	b.await(flameLabels, "open_sessions")
	b.await("#subject", human.Text(hostileComm))
	b.await("#holders", "allocated at open_session")
	squeezed := func(text string) string { return strings.Join(strings.Fields(text), "") }
	if shown := b.text("#holders tbody tr"); !strings.Contains(squeezed(text), squeezed(shown)) {
		t.Errorf("the page has\n%s\nand the report\n%s", shown, text)
	}
}

// view serves files with `allocprof view`, which needs no root, and returns the page's URL.
func view(t testing.TB, files ...string) (url string) {
	t.Helper()
	binary, err := buildOnce()
	if err != nil {
		t.Fatal(err)
	}
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	failOnRace(t, "/")
	cmd := exec.Command(binary, append([]string{"view"}, files...)...)
	cmd.Stderr = log
	testenv.Start(t, cmd)
	printed := func() string { return textOf(t, log.Name()) }
	testenv.Watch(t, cmd, printed)
	testenv.Eventually(t, "view to answer", func() bool {
		url = printed()
		return strings.HasSuffix(url, "\n")
	})
	if !strings.HasPrefix(url, "allocprof: open http://127.0.0.1:") {
		t.Fatal(url)
	}
	return strings.Fields(url)[2]
}

func TestPageBeginsWithTheAccountOfRSS(t *testing.T) {
	b := openBrowser(t)
	b.visit(view(t, reporttest.Mapper().Save(t, "mapper.pb.gz")))
	b.await("#part-rss", "161 MiB+61 MiB")
	b.await("#part-anon", "touched by map_segment")
	b.await("#cause", "likely a mapping")
	b.click("#measure-resident")
	b.await("#table", "heap (hint)")
	b.await("#timeline", "Resident memory")
	b.await("#timeline .legend", "map_segment")
}

func TestPageControls(t *testing.T) {
	b := openBrowser(t)
	shop := reporttest.Shop()
	shop.Alloc(shop.Start(101, "cron"), mib, "read_table", "cron_main")
	file := shop.Save(t, "shop.pb.gz")
	url := view(t, file)
	check := func(name string, steps func()) {
		t.Run(name, func(t *testing.T) {
			b.t = t
			b.visit(url)
			b.await(firstRow, "remember_order")
			steps()
		})
	}

	check("measures", func() {
		b.await(firstRow, "30 MiB± 1.9 MiB960")
		for measure, top := range map[string]string{"allocated": "render_reply", "peak": "load_catalogue"} {
			b.click("#measure-" + measure)
			b.await(firstRow, top)
		}
	})
	check("zoom, and the URL holds it", func() {
		b.await(flameLabels, "cache_page")
		b.click(`#flame g[name="remember_order"]`)
		b.await(flameLabels, "!cache_page")
		b.visit(evaluate[string](b, "location.href"))
		b.await(flameLabels, "xmalloc")
		b.await(flameLabels, "!cache_page")
		b.click("#reset-zoom")
		b.await(flameLabels, "cache_page")
	})
	check("inverted", func() {
		b.click("#invert")
		b.await(`#invert[aria-pressed="true"]`, "Inverted")
		b.focus("#flame")
		b.press(kb.ArrowDown)
		b.await("#flame-status", "xmalloc")
	})
	check("search", func() {
		b.press("/", kb.Backspace, "CACHE") // chromedp types the slash even though the page cancels its key
		b.await("#matches", "1 stack matches: 4.0 MiB")
		b.await("#flame .match", "cache_page")
		b.await("#table", "!remember_order")
		b.press("(")
		b.await("#table", "No stack matches")
	})
	check("sort", func() {
		b.click("#sort-function")
		b.await(firstRow, "cache_page")
		b.click("#sort-bytes")
		b.await(firstRow, "remember_order")
		b.click("#sort-bytes")
		b.await(firstRow, "read_table")
	})
	check("two moments", func() {
		b.clickAt("#timeline svg", 0.3)
		b.await("#timeline", "second moment")
		b.clickAt("#timeline svg", 0.9)
		b.await("#flame-title", "Change")
		b.await("#flame .grew", "remember_order")
		b.await("#table", "!cache_page")
	})
	check("keyboard", func() {
		b.focus("#flame")
		b.press(kb.ArrowDown, kb.ArrowDown, kb.ArrowDown, kb.ArrowLeft)
		b.await("#flame-status", "cache_page")
		b.press(kb.Enter)
		b.await(flameLabels, "!remember_order")
		b.press(kb.Escape)
		b.await(flameLabels, "remember_order")

		b.focus(firstRow)
		b.press(kb.ArrowDown, kb.ArrowDown)
		b.await("#detail", "cron_main")

		// From the second second to the last: 58 of 512 KiB, and the spike is gone.
		b.focus("#moment-from")
		b.press(kb.ArrowRight, kb.ArrowRight)
		b.await(firstRow, "-100 MiB")
		b.await("#table", "+29 MiB")
		b.await("#flame .shrank", "load_catalogue")
	})
	check("one process", func() {
		b.click("#tab-processes")
		b.await("#processes", "cron")
		b.click("#process-101")
		b.await("#measure-live", "1.0 MiB")
		b.await("#table", "!remember_order")
	})
	check("suspects", func() {
		b.click("#see-suspects")
		b.await("#suspects", "remember_ordershop.c:40")
		b.click("#suspects button")
		b.await("#flame .above", "handle_request")
	})
	check("another file, which is empty", func() {
		b.visit(view(b.t, reporttest.New().Save(b.t, "empty.pb.gz"), file))
		b.await(firstRow, "remember_order")
		b.focus("#choose-file")
		b.press(kb.ArrowUp)
		b.await("#flame-empty", "No allocation was sampled. Put the program to work")
	})
	check("themes", func() {
		colours := map[string]bool{}
		for _, theme := range []string{"light", "dark"} {
			b.click("#theme")
			b.await("#theme", theme)
			colours[evaluate[string](b, "getComputedStyle(document.body).color")] = true
		}
		if len(colours) != 2 {
			b.t.Errorf("both themes have text in %v", colours)
		}
	})
}

func TestViewFormats(t *testing.T) {
	file := reporttest.Shop().Save(t, "shop.pb.gz")
	for args, want := range map[string]struct {
		status int
		text   string
	}{
		"-format folded -measure peak FILE": {0, "main;load_catalogue 104857600\n"},
		"-format json FILE":                 {0, `"function":"remember_order"`},
		"-format text FILE":                 {0, "Leak suspects"},
		"":                                  {2, "no file"},
		"-o report.pdf FILE":                {2, "-format"},
		"-format json FILE FILE":            {2, "one file"},
		"-format json -measure kept FILE":   {2, "short_lived"},
		"-listen 127.0.0.1:x FILE":          {1, "-listen"},
		"missing.pb.gz":                     {1, "read missing.pb.gz"},
	} {
		got := invoke(t, strings.Fields("view "+strings.ReplaceAll(args, "FILE", file))...)
		if got.status != want.status || !strings.Contains(got.stdout+got.stderr, want.text) {
			t.Errorf("view %s: %+v, want %+v", args, got, want)
		}
	}
}

// BenchmarkPageOf100kStacks times the page from its request to the painted flame graph, and then
// each of a round of zooms from the click to the next paint.
func BenchmarkPageOf100kStacks(bench *testing.B) {
	const painted = `await new Promise((done) => requestAnimationFrame(() => setTimeout(done)))`
	url, b := view(bench, reporttest.Large().Save(bench, "large.pb.gz")), openBrowser(bench)
	var opening, zooming float64
	for bench.Loop() {
		b.visit(url)
		opening += evaluate[float64](b, `(async () => {
			while (!document.querySelector("#flame g")) await new Promise((done) => setTimeout(done, 5));
			%s;
			return performance.now();
		})()`, painted)
		zooming += evaluate[float64](b, `(async () => {
			const [boxes, began] = [[8, 0, 30, 0, 60, 0], performance.now()];
			for (const box of boxes) {
				document.querySelectorAll("#flame g")[box].dispatchEvent(new MouseEvent("click"));
				await new Promise((done) => addEventListener("hashchange", done, {once: true}));
				%s;
			}
			return (performance.now() - began) / boxes.length;
		})()`, painted)
	}
	bench.ReportMetric(opening/float64(bench.N), "ms/open")
	bench.ReportMetric(zooming/float64(bench.N), "ms/zoom")
}
