package ui

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"
	"github.com/google/pprof/profile"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/analysis/diff"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/internal/ui/tui"
	"github.com/allocprof/allocprof/internal/ui/web"
)

// Each reader here takes the figures out of what one view puts out, as a user or a tool would.

// line is a row, or the total. margin is empty in a view that has no intervals.
type line struct {
	function, bytes, margin string
	noise                   bool
}

func newLine(function string, bytes, margin float64, noise bool) line {
	return line{function, human.Bytes(bytes), human.Bytes(margin), noise}
}

func withoutMargins(lines []line) []line {
	for i := range lines {
		lines[i].margin, lines[i].noise = "", false
	}
	return lines
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func written(write func(io.Writer) error) string {
	var text strings.Builder
	must(0, write(&text))
	return text.String()
}

const size = `(-?[\d.]+ [KMG]?i?B)`

// scan finds lines by a pattern whose groups are bytes, margin and perhaps function.
func scan(text, pattern string) (lines []line) {
	for _, match := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(text, -1) {
		lines = append(lines, line{function: append(match, "total")[3], bytes: match[1], margin: match[2]})
	}
	return lines
}

func (c choice) of(p *model.Profile) *model.Profile {
	if c.pid != 0 {
		p = must(p.Only(c.pid))
	}
	return must(report.Options{Thread: c.thread}.Choose(p))
}

func (c choice) query(more ...string) url.Values {
	query := url.Values{"thread": {c.thread}}
	if c.pid != 0 {
		query.Set("pid", strconv.Itoa(c.pid))
	}
	for pair := range slices.Chunk(more, 2) {
		query.Set(pair[0], pair[1])
	}
	return query
}

func readSummary(p *model.Profile, c choice) []line {
	text := written(func(w io.Writer) error { return report.WriteText(w, c.of(p)) })
	_, section, _ := strings.Cut(text, "Top stacks by "+c.measure)
	section, _, _ = strings.Cut(section, "\n\n")
	return append(scan(text, `^  `+c.measure+` +`+size+` ± `+size), scan(section, `^ *`+size+` ± `+size+`.* #\d+  (\w+)`)...)
}

func readTerminal(source model.Source, c choice) []line {
	screen := tui.New(source, tui.Options{View: report.Options{Thread: c.thread}})
	screen.Update(tea.WindowSizeMsg{Width: 200, Height: 4 * functions})
	screen.Update(screen.Init()())
	text := ansi.Strip(screen.View().Content)
	return append(scan(text, `^live `+size+` ± `+size), scan(text, `^ *`+size+` ± `+size+` .*? (site_\d+)`)...)
}

func readPprof(path string, c choice) []line {
	file := must(os.Open(path))
	defer file.Close()
	p, sums := must(profile.Parse(file)), map[string]aggregate.Estimate{}
	index := must(p.SampleIndexByName(map[string]string{"live": "inuse_space", "allocated": "alloc_space"}[c.measure]))
	for _, s := range p.Sample {
		if s.Value[index] != 0 && (c.pid == 0 || s.NumLabel["pid"][0] == int64(c.pid)) && (c.thread == "" || s.HasLabel("thread", c.thread)) {
			function := s.Location[len(s.Location)-3].Line[0].Function.Name
			sums[function] = sums[function].Plus(aggregate.Estimate{Bytes: float64(s.Value[index])})
		}
	}
	return withoutMargins(ranked(sums, false))
}

func readMetrics(source exporter.Source, names exporter.Resolver, c choice) []line {
	collector, registry := must(exporter.NewCollector(source, exporter.MetricsOptions{Names: names, MaxStacks: 10000})), prometheus.NewRegistry()
	defer collector.Close()
	registry.MustRegister(collector)
	sums := map[string]aggregate.Estimate{}
	for _, family := range must(registry.Gather()) {
		if family.GetName() != map[string]string{"live": "allocprof_inuse_bytes", "allocated": "allocprof_alloc_bytes_total"}[c.measure] {
			continue
		}
		for _, metric := range family.Metric {
			for _, label := range metric.Label {
				if bytes := metric.GetGauge().GetValue() + metric.GetCounter().GetValue(); label.GetName() == "function" && bytes != 0 {
					sums[label.GetValue()] = sums[label.GetValue()].Plus(aggregate.Estimate{Bytes: bytes})
				}
			}
		}
	}
	return withoutMargins(ranked(sums, false))
}

func readDiff(result *diff.Result) (lines []line) {
	text := written(func(w io.Writer) error { return result.WriteTable(w, diff.Layout{}) })
	for _, m := range regexp.MustCompile(`(?m)^ *(~ )?\+?`+size+` +(?:±`+size+`|exact) .* (site_\d+|total)`).FindAllStringSubmatch(text, -1) {
		l := line{m[4], m[2], m[3], m[1] != ""}
		if l.margin == "" {
			l.margin = "0 B"
		}
		if l.function == "total" {
			lines = slices.Insert(lines, 0, l)
		} else if l.bytes != "0 B" { // it is listed for what it allocated
			lines = append(lines, l)
		}
	}
	return lines
}

// pageTable and pageStacks are what the page's script draws. The tests in test/e2e go on from there, in a browser.
type pageTable struct {
	Key         string
	Total, Rows struct {
		Bytes, Margin []float64
		Noise, First  []int
	}
	Members struct{ Stack []int }
	// A document has Tables.
	Tables []pageTable
}

type pageStacks struct {
	Frames []struct{ Function string }
	Packed []byte
	Owner  []int
}

func (t pageTable) lines(stacks pageStacks, measure string) []line {
	if t.Tables != nil {
		t = t.Tables[slices.IndexFunc(t.Tables, func(t pageTable) bool { return t.Key == measure })]
	}
	var heads []string
	packed := bytes.NewReader(stacks.Packed)
	for _, owner := range stacks.Owner {
		for i := range must(binary.ReadUvarint(packed)) {
			if frame := must(binary.ReadUvarint(packed)); int(i) == owner {
				heads = append(heads, stacks.Frames[frame].Function)
			}
		}
	}
	lines := []line{newLine("total", t.Total.Bytes[0], t.Total.Margin[0], t.Total.Noise[0] == 1)}
	for i, first := range t.Rows.First {
		lines = append(lines, newLine(heads[t.Members.Stack[first]], t.Rows.Bytes[i], t.Rows.Margin[i], t.Rows.Noise[i] == 1))
	}
	return lines
}

func readPage(t *testing.T, server http.Handler, route string, query url.Values, measure string) []line {
	response := httptest.NewRecorder()
	server.ServeHTTP(response, httptest.NewRequest("GET", "/api/"+route+"?"+query.Encode(), nil))
	var body struct {
		Answer  pageTable
		Stacks  pageStacks
		Missing string
	}
	if err := json.Unmarshal(response.Body.Bytes(), &body); err != nil || body.Missing != "" {
		t.Fatalf("%s?%s: %v %s", route, query.Encode(), err, body.Missing)
	}
	return body.Answer.lines(body.Stacks, measure)
}

type savedPage struct {
	Answers map[string]json.RawMessage
	Stacks  pageStacks
}

func savePage(files ...*model.Profile) (page savedPage) {
	_, text, _ := strings.Cut(written(func(w io.Writer) error { return web.WriteReport(w, files) }), `<script id="answers" type="application/json">`)
	must(0, json.NewDecoder(strings.NewReader(text)).Decode(&page))
	return page
}

func (p savedPage) read(route, file string, c choice, more ...string) []line {
	var answer pageTable
	key := append([]string{route, file, c.query().Get("pid"), c.thread, ""}, more...)
	must(0, json.Unmarshal(p.Answers[strings.Join(key, "\n")], &answer))
	return answer.lines(p.Stacks, c.measure)
}
