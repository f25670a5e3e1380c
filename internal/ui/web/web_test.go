package web

import (
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

// The page itself is driven in a browser by test/e2e.

func ask(t *testing.T, handler http.Handler, method, path string) (*http.Response, string) {
	t.Helper()
	server := httptest.NewServer(handler)
	defer server.Close()
	request, _ := http.NewRequest(method, server.URL+path, nil)
	response, err := server.Client().Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return response, string(body)
}

func TestRoutes(t *testing.T) {
	run := reporttest.Shop()
	run.Thread = "io"
	run.Alloc(run.Start(101, "other"), 1<<20, "elsewhere")
	for _, c := range []struct {
		method, path string
		status       int
		has, lacks   string
	}{
		{"GET", "/", 200, "importmap", "remember_order"},
		{"GET", "/api/page", 200, `"live":true`, "<html"},
		{"GET", "/api/profile?pid=101", 200, "elsewhere", "remember_order"},
		{"GET", "/api/folded?measure=short_lived", 200, "shop;main;handle_request;render_reply 314572800\n", "cache_page"},
		{"GET", "/api/folded?thread=io&by=thread", 200, "other;io;elsewhere 1048576\n", "remember_order"},
		{"GET", "/api/folded?thread=gc", 400, "choose one of io", "main"},
		{"GET", "/api/page?pid=7", 200, `"missing":"process 7`, "tables"},
		{"GET", "/api/change?from=1&to=2", 200, "no longer has", "rows"},
		{"GET", "/api/suspects", 200, "remember_order", "cache_page"},
		{"GET", "/api/lifetimes", 200, `"lifetimes":{"\u003c1ms":314572800}`, "<html"},
		{"GET", "/api/folded?measure=fast", 400, "short_lived", "main"},
		{"GET", "/api/profile?pid=7", 400, "process 7", "main"},
		{"GET", "/api/profile?pid=x", 400, "number", "main"},
		{"GET", "/page/main.js", 404, "not found", "import"},
		{"POST", "/api/page", 405, "Not Allowed", "main"},
	} {
		response, body := ask(t, Handler(run), c.method, c.path)
		if response.StatusCode != c.status || !strings.Contains(body, c.has) || strings.Contains(body, c.lacks) {
			t.Errorf("%s %s: %s: %.500s", c.method, c.path, response.Status, body)
		}
	}
}

func TestPolicyAllowsOnlyThePagesOwnScripts(t *testing.T) {
	policy := func() string {
		response, _ := ask(t, Handler(reporttest.New()), "GET", "/")
		return response.Header.Get("Content-Security-Policy")
	}
	if first := policy(); !strings.HasPrefix(first, "default-src 'none'; script-src 'nonce-") ||
		strings.Contains(first, "unsafe") || first == policy() {
		t.Errorf("the policy is loose, or its nonce is fixed: %s", first)
	}
}

func TestFilesAreChosenByNumber(t *testing.T) {
	reports, err := report.Open(reporttest.Shop().Save(t, "shop.pb.gz"), reporttest.New().Save(t, "empty.pb.gz"))
	if err != nil {
		t.Fatal(err)
	}
	for query, stacks := range map[string]bool{"": false, "0": true, "1": false} {
		_, body := ask(t, FileHandler(reports), "GET", "/api/folded?file="+query)
		if strings.Contains(body, "remember_order") != stacks {
			t.Errorf("file=%s gives %q", query, body)
		}
	}
	for _, query := range []string{"2", "-1", "shop.pb.gz"} {
		if response, _ := ask(t, FileHandler(reports), "GET", "/api/profile?file="+query); response.StatusCode != 400 {
			t.Errorf("file=%s: %s", query, response.Status)
		}
	}
}

func BenchmarkLargeDocument(b *testing.B) {
	handler, request := Handler(reporttest.Large()), httptest.NewRequest("GET", "/api/page", nil)
	request.Header.Set("Accept-Encoding", "gzip")
	for b.Loop() {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, request)
		b.ReportMetric(float64(response.Body.Len()), "B/response")
	}
}

// The first release kept only the top stacks of each moment.
func TestAnOlderFileHasATimeline(t *testing.T) {
	files, err := report.Open("../../../exporter/testdata/v1-profile.pb.gz")
	if err != nil {
		t.Fatal(err)
	}
	p := files[0]
	m := newFileViewer(files).momentsOf(p, p, scope{}, model.Live)
	change := func() *table {
		change, err := m.change(m.ids[1], m.ids[5], false, newDictionary())
		if err != nil {
			t.Fatal(err)
		}
		return change
	}
	want := whole(p.History[4].Live.Bytes - p.History[0].Live.Bytes)
	if got := change(); got.Total.Bytes[0] != want || len(got.Rows.Size) != 2 || m.timeline().Series[0].Bytes[5] != 5*8192 {
		t.Errorf("the change is %+v, want %d in two rows", got, want)
	}
	// A stack that was not among the top did not grow from nothing.
	p.History[0].Stacks, p.History[0].Unlisted = p.History[0].Stacks[:1], 4000
	if got := change(); got.Total.Bytes[0] != want || !slices.Equal(got.Rows.Bytes, []int64{4 * 8192, 4 * 4000}) {
		t.Errorf("with a stack unlisted, the change is %+v", got)
	}
}

func TestResidentChangeIsThatOfDiff(t *testing.T) {
	run := reporttest.New()
	p, usage := run.Start(1, "mapper"), aggregate.Usage{Anon: 90 << 20}
	var paths []string
	for second := range 6 {
		p.Measure(usage)
		run.Touch(p, 16*second, aggregate.AnonMemory, "map_segment", "main")
		usage.Anon += uint64(second+2) << 20 // of which 2 MiB have no sample
		p.Measure(usage)
		run.Tick()
		paths = append(paths, run.Save(t, "mapper.pb.gz"))
	}
	files, err := report.Open(paths[1], paths[4])
	if err != nil {
		t.Fatal(err)
	}
	now := model.Take(run)
	ofRun := (&viewer{}).momentsOf(now, now, scope{}, model.Resident)
	got, err := ofRun.change(ofRun.ids[1], ofRun.ids[4], false, newDictionary())
	want, otherErr := newFileViewer(files).momentsOf(files[0], files[0], scope{}, model.Resident).change(files[0].File, files[1].File, false, newDictionary())
	if err != nil || otherErr != nil {
		t.Fatal(err, otherErr)
	}
	if !reflect.DeepEqual(got.Rows, want.Rows) || !slices.Equal(got.Rows.Bytes, []int64{9 << 20, 6 << 20}) || got.Total.Margin[0] != 0 {
		t.Errorf("the run has %+v in all %+v, and its files %+v", got.Rows, got.Total, want.Rows)
	}
}

func TestTheTimelineNeverShowsMoreAsLiveThanThePeak(t *testing.T) {
	run := reporttest.New()
	for pid := range 4 {
		p := run.Start(1+pid, "job")
		run.Alloc(p, 10<<20, "work")
		if pid%2 == 0 {
			run.Tick()
		}
		p.Exit()
	}
	run.Tick()
	final := model.TakeWith(run, aggregate.SnapshotOptions{History: true, LiveAtExit: true})
	all := final.Timeline(model.Live, 1)
	if !slices.Equal(all.Total, []float64{0, 10 << 20, 10 << 20, 0}) || !slices.Equal(all.Left, []float64{0, 0, 20 << 20, 40 << 20}) {
		t.Errorf("all have %v, and left %v", all.Total, all.Left)
	}
	one, _ := final.Only(2)
	if got := one.Timeline(model.Live, 1).Total; !slices.Equal(got, []float64{0, 0, 10 << 20, 10 << 20}) {
		t.Errorf("one has %v", got)
	}
}
