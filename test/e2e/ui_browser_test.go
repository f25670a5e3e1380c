package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/allocprof/allocprof/internal/testenv"
)

// browser is a tab of headless Chromium. Whatever a page writes to the console fails the test,
// which covers exceptions and breaches of the content security policy.
type browser struct {
	t   testing.TB
	ctx context.Context
}

func openBrowser(t testing.TB) *browser {
	t.Helper()
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(testenv.Tool(t, "chromium")),
		chromedp.WindowSize(1280, 1400), chromedp.DisableGPU, chromedp.Flag("disable-quic", true),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.WSURLReadTimeout(90*time.Second))
	limited, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	allocator, closeBrowser := chromedp.NewExecAllocator(limited, options...)
	ctx, closeTab := chromedp.NewContext(allocator)

	var console sync.WaitGroup
	messages := chromedp.Console(ctx)
	console.Go(func() {
		for message, err := range messages {
			if err != nil {
				return
			}
			t.Errorf("the page's console has: %.500s", message.Text)
		}
	})
	t.Cleanup(func() {
		closeTab()
		closeBrowser()
		cancel()
		console.Wait()
	})
	return &browser{t, ctx}
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	if err := chromedp.Do(b.ctx, steps...); err != nil {
		b.t.Fatal(err)
	}
}

// visit loads a page afresh, even if only the fragment differs.
func (b *browser) visit(url string) {
	b.t.Helper()
	b.do(chromedp.Navigate("about:blank"), chromedp.Navigate(url))
}

// settle waits for the page to be painted. Until then Chromium drops input, and the flame graph's
// boxes are not in their places.
func (b *browser) settle() {
	b.t.Helper()
	evaluate[bool](b, `(async () => {
		for (let frame = 0; frame < 3 || performance.getEntriesByName("first-contentful-paint").length === 0; frame++) {
			await new Promise(requestAnimationFrame);
		}
		return true;
	})()`)
}

func evaluate[T any](b *browser, format string, args ...any) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](fmt.Sprintf(format, args...), chromedp.EvalAwaitPromise))
	if err != nil {
		b.t.Fatal(err)
	}
	return value
}

// text joins the text of the visible elements that match a selector.
func (b *browser) text(selector string) string {
	b.t.Helper()
	return evaluate[string](b, `[...document.querySelectorAll(%q)].filter((e) => e.checkVisibility())
		.map((e) => e.textContent).join("\n")`, selector)
}

// await waits until the elements that match a selector show a text; or with a leading "!", do not.
func (b *browser) await(selector, text string) {
	b.t.Helper()
	wanted, absent := strings.CutPrefix(text, "!")
	shown, found := "", false
	defer func() {
		if !found {
			b.t.Logf("%s has %.500q", selector, shown)
		}
	}()
	testenv.Eventually(b.t, fmt.Sprintf("%q in %s", text, selector), func() bool {
		if b.t.Failed() {
			b.t.FailNow()
		}
		shown = b.text(selector)
		found = shown != "" && strings.Contains(shown, wanted) != absent
		return found
	})
}

// clickAt clicks with the mouse on an element, at a share of its width. It waits until the element
// stands still and is on top there, since the flame graph's library places its boxes from a timer.
func (b *browser) clickAt(selector string, share float64) {
	b.t.Helper()
	var point []float64
	testenv.Eventually(b.t, selector+" to stand still", func() bool {
		b.settle()
		before := point
		point = evaluate[[]float64](b, `{
			const element = document.querySelector(%q);
			element.scrollIntoView({block: "nearest"});
			const box = element.getBoundingClientRect();
			const point = [box.left + %g * box.width, box.top + box.height / 2];
			const moving = [element, ...element.querySelectorAll("*")].some((e) => e.__transition);
			!moving && element.contains(document.elementFromPoint(...point)) ? point : [];
		}`, selector, share)
		return len(point) > 0 && slices.Equal(point, before)
	})
	b.do(chromedp.MouseClickXY(point[0], point[1]))
}

func (b *browser) click(selector string) {
	b.t.Helper()
	b.clickAt(selector, 0.5)
}

func (b *browser) press(keys ...string) {
	b.t.Helper()
	b.settle()
	b.do(chromedp.KeyEvent(strings.Join(keys, "")))
}

func (b *browser) focus(selector string) {
	b.t.Helper()
	evaluate[bool](b, `document.querySelector(%q).focus(), true`, selector)
}
