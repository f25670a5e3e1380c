package e2e

import (
	"encoding/base64"
	"encoding/json"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
	"github.com/allocprof/allocprof/internal/ui/web"
)

// profiler serves a scripted run. Holding its lock suspends it, and without a run it is down.
type profiler struct {
	sync.Mutex
	run *reporttest.Run
}

func (p *profiler) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	p.Lock()
	defer p.Unlock()
	if p.run == nil {
		w.Write([]byte("down")) // which is no JSON; a refused connection would be in the console
		return
	}
	web.Handler(p.run).ServeHTTP(w, request)
}

func (p *profiler) do(change func()) {
	p.Lock()
	defer p.Unlock()
	change()
}

func TestPageSaysWhenItIsNotLive(t *testing.T) {
	t.Parallel()
	b, p := openBrowser(t), &profiler{run: workers()}
	server := httptest.NewServer(p)
	defer server.Close()
	b.visit(server.URL)
	b.await("#pause", "Live")

	evaluate[bool](b, `getSelection().selectAllChildren(document.querySelector("#table")), true`)
	b.await("#pause", "Paused while text is selected")
	evaluate[bool](b, `getSelection().empty(), true`)
	b.await("#pause", "Live")

	p.do(func() {
		b.await("#pause", "Stale")
		b.await("#problem", "These figures are from")
		p.run.Sample(p.run.Start(3, "late"), certain(84*mib), "late", "main")
	})
	b.await("#measure-live", "300 MiB")
	b.await("#pause", "Live")

	// The slider keeps the focus, and its moment, while the page is refreshed.
	b.focus("#moment-from")
	b.press(kb.ArrowRight, kb.ArrowRight)
	b.await(changeCard, "+180 MiB")
	link := evaluate[string](b, "location.href")
	p.do(func() {
		for range 2000 {
			p.run.Tick()
		}
	})
	b.await("#subject", "33m")
	b.await(changeCard, "+180 MiB")
	if focused := evaluate[string](b, `document.activeElement.id + " " + document.activeElement.ariaValueText`); !strings.HasPrefix(focused, "moment-from ") || !strings.Contains(focused, ":") {
		t.Errorf("the focus is on %q", focused)
	}
	b.visit(link)
	b.await("#problem", "no longer has the two moments")
	b.await("#measures", "!Change")

	b.visit(server.URL + "#pid=2")
	b.await("#measure-live", "1.0 MiB")
	p.do(func() { p.run = nil })
	b.await("#pause", "Stale")
	p.do(func() { p.run = reporttest.Rebuilt() })
	b.await("#problem", "process 2 is not in this profile")
	if figures := b.text("#measures"); figures != "" {
		t.Errorf("the page still shows %q", figures)
	}
	b.click("#show-all")
	b.await("#pause", "Live")
}

func TestPageKeepsTheReadersPlace(t *testing.T) {
	t.Parallel()
	b, run := openBrowser(t), workers()
	const short = "shop::Index::insert"
	run.Mangled = map[string]string{short: "_ZN4shop5IndexIN4shop7InvoiceEiE6insertEv"}
	run.Sample(run.Start(3, "a-program-with-a-long-name"), certain(mib), short, "main")
	run.Pass(72 * time.Hour)
	url := view(t, run.Save(t, "run.pb.gz"))
	back := func() { evaluate[bool](b, "history.back(), true") }
	check := func(name string, steps func()) {
		t.Run(name, func(t *testing.T) {
			b.t = t
			b.visit(url)
			b.await(firstRow, "keep_request")
			steps()
		})
	}

	check("Back undoes one step, in the search box too", func() {
		b.click("#measure-peak")
		b.focus("#search")
		b.press("config")
		b.await("#matches", "1 stack matches")
		back()
		b.await(firstRow, "keep_request")
		b.await(`#measure-peak[aria-pressed="true"]`, "Peak")
		if text := evaluate[string](b, `document.getElementById("search").value`); text != "" {
			b.t.Errorf("the search box still has %q", text)
		}
		back()
		b.await(`#measure-live[aria-pressed="true"]`, "Live")
	})
	check("Inverted keeps the zoom", func() {
		b.click(`#flame g[name="load_config"]`)
		b.await(flameLabels, "!keep_request")
		b.click("#invert")
		b.await(`#invert[aria-pressed="true"]`, "Inverted")
		b.await(flameLabels, "load_config")
		b.await(flameLabels, "!keep_request")
	})
	check("days have dates, and template arguments are searched", func() {
		b.await("#timeline .axis", " Jan ")
		b.focus("#search")
		b.press("voice,i")
		b.await(firstRow, short)
	})
	check("sizes read as in the terminal", func() {
		random, want := rand.New(rand.NewPCG(1, 2)), map[string]float64{}
		for range 3000 {
			size := math.Round(math.Exp2(45*random.Float64())) * float64(1-2*random.IntN(2))
			want[human.Bytes(size)] = size
		}
		for _, size := range []float64{0, 1023, 10188, 10189, 10752, 11776, mib - 1} {
			want[human.Bytes(size)] = size
		}
		sizes, _ := json.Marshal(want)
		b.visit("about:blank") // the page's policy lets no test import its modules
		module := base64.StdEncoding.EncodeToString([]byte(textOf(b.t, "../../internal/ui/web/page/format.js")))
		if wrong := evaluate[[]string](b, `import("data:text/javascript;base64,%s").then(({bytes}) =>
			Object.entries(%s).filter(([text, size]) => bytes(size) !== text).map(String))`, module, sizes); len(wrong) > 0 {
			b.t.Errorf("the page writes these otherwise: %q", wrong)
		}
	})
	check("no text is cut off at 400 px", func() {
		b.do(chromedp.EmulateViewport(400, 800))
		b.firstToLast()
		for _, tab := range []string{"profile", "suspects", "processes", "sampler"} {
			b.click("#tab-" + tab)
			b.await("#tab-"+tab+"[aria-current]", "")
			b.settle()
			if cut := evaluate[[]string](b, `[...document.querySelectorAll("html, body *:not(svg *, .for-keyboard)")]
				.filter((e) => e.checkVisibility() && e.clientWidth > 0 && e.scrollWidth > e.clientWidth + 1)
				.map((e) => e.tagName + "#" + e.id + "." + e.className)`); len(cut) > 0 {
				b.t.Errorf("in %s: %q", tab, cut)
			}
		}
	})
}
