package diff

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// The table names a stack by its first functions, each cut to a width.
const tableFunctions, functionWidth = 3, 60

// Layout says how much a table shows.
type Layout struct {
	// Top is the number of rows, or zero for all. Each opens to so many Paths.
	Top, Paths int
	Frames     report.Frames
}

// WriteTable writes a row for each of the user's frames at which something changed.
func (r *Result) WriteTable(w io.Writer, layout Layout) error {
	top, frames := layout.Top, layout.Frames.Or(tableFunctions)
	out := bufio.NewWriter(w)
	for i, f := range []*model.Profile{r.A, r.B} {
		total := human.Bytes([]float64{r.Total.Before.Bytes, r.Total.After.Bytes}[i]) + " " + r.Measure.Name
		if r.Measure == model.Live && report.IsLiveHeapMissing(f) {
			total = "live heap not measured"
		}
		fmt.Fprintf(out, "%c  %s  %s, %s\n", 'A'+i, f.File, f.Time.Format(time.DateTime), total)
	}
	if r.isLiveHeapMissing() {
		fmt.Fprintln(out, strings.Join(r.Notes, "\n"))
		return out.Flush()
	}
	fmt.Fprintf(out, "%s\n\n", strings.Join(r.Notes, "\n"))
	if r.Holders != nil {
		out.WriteString(r.Holders.Table(top, r.A.Estimated || r.B.Estimated))
		return out.Flush()
	}

	changed := r.Groups()
	if len(changed) == 0 {
		fmt.Fprintln(out, "Nothing changed.")
		return out.Flush()
	}
	shown := changed
	if top > 0 {
		shown = changed[:min(top, len(changed))]
	}
	// The last figure is the one that only this kind of comparison has.
	extraName, extra := "", func(*Row) string { return "" }
	switch {
	case r.ByBlock && slices.ContainsFunc(changed, func(g *Group) bool { return g.Resized != 0 }):
		extraName, extra = "RESIZED", func(row *Row) string { return report.Change(row.Resized) }
	case r.Measure.OfPages:
		extraName, extra = "MEMORY", (*Row).describeMemory
	case r.hasAllocated():
		extraName, extra = "ALLOCATED", func(row *Row) string { return report.Change(row.AllocatedChange()) }
	}
	extraWidth := 9
	for _, g := range shown {
		extraWidth = max(extraWidth, len(extra(&g.Row)))
	}
	line := func(change, margin, added, freed, kept, last, stack string) {
		fmt.Fprintf(out, "%11s %9s %9s %9s %9s", change, margin, added, freed, kept)
		if extraName != "" {
			fmt.Fprintf(out, " %*s", extraWidth, last)
		}
		fmt.Fprintf(out, "  %s\n", stack)
	}
	noise := false
	figures := func(row *Row, stack string) {
		change, margin := report.Change(row.Change()), "exact"
		if row.Margin() > 0 {
			margin = "±" + human.Bytes(row.Margin())
		}
		if row.Noise() {
			change, noise = "~ "+change, true
		}
		line(change, margin, human.Bytes(row.Added.Bytes), human.Bytes(row.Freed.Bytes), human.Bytes(row.Kept.Bytes), extra(row), stack)
	}
	line("CHANGE", "95%", "ADDED", "FREED", "KEPT", extraName, "STACK")
	closed := false
	for _, g := range shown {
		figures(&g.Row, g.title(len(r.processes) > 1, frames))
		if len(g.Paths) < 2 {
			continue
		}
		for _, path := range g.Paths[:min(layout.Paths, len(g.Paths))] {
			figures(path, "  "+path.brief(len(r.processes) > 1, frames)+path.below())
		}
		closed = closed || len(g.Paths) > layout.Paths
	}
	figures(&r.Total, "total")
	if noise {
		fmt.Fprintln(out, "\n~ marks a change within sampling noise; a smaller -interval narrows it.")
	}
	if slices.ContainsFunc(shown, (*Group).isHint) {
		fmt.Fprintln(out, "\nA hint only touched those pages first. A heap reuses its pages, so other code may be holding them.")
	}
	if closed {
		fmt.Fprintln(out, "\nA row with several paths shows the first. -paths N lists N of them.")
	}
	if more := len(changed) - len(shown); more > 0 {
		fmt.Fprintf(out, "\nChanged rows not shown: %s. -top 0 shows them all.\n", human.Count(float64(more)))
	}
	return out.Flush()
}

func (g *Group) title(withComm bool, depth int) string {
	if len(g.Paths) > 1 {
		return fmt.Sprintf("%s (%s paths)", g.brief(withComm, depth), human.Count(float64(len(g.Paths))))
	}
	return g.brief(withComm, depth)
}

// below names the function that the user's frame called, which may be all that tells two paths apart.
func (r *Row) below() string {
	if owner := r.Owner(); owner > 0 {
		return ", in " + r.Frames[owner-1].Fit(functionWidth)
	}
	return ""
}

// brief names a row's stack as the other views do: from the user's first frame.
func (r *Row) brief(withComm bool, depth int) string {
	frames := r.Own()
	var functions []string
	for _, frame := range frames[:min(depth, len(frames))] {
		function := []rune(frame.Function)
		if len(function) > functionWidth {
			function = append(function[:functionWidth-1], '…')
		}
		if functions = append(functions, string(function)); frame.Function == "main" {
			break
		}
	}
	if place := frames[0].Place(); place != "" {
		functions[0] += " " + place
	}
	if r.Thread != "" {
		functions[0] = "[" + strings.Trim(r.Thread, "[]") + "] " + functions[0]
	}
	if withComm && r.Process.Comm != "" {
		functions[0] = r.Process.Comm + ": " + functions[0]
	}
	return strings.Join(functions, " < ")
}

type jsonAmount struct {
	Bytes   int64 `json:"bytes"`
	Objects int64 `json:"objects"`
}

type jsonRow struct {
	StackID   string           `json:"stack_id,omitempty"`
	Comm      string           `json:"comm,omitempty"`
	Thread    string           `json:"thread,omitempty"`
	Memory    aggregate.Memory `json:"memory,omitempty"`
	Hint      bool             `json:"hint,omitempty"`
	Function  string           `json:"function,omitempty"`
	Functions []string         `json:"functions,omitempty"`
	Before    jsonAmount       `json:"before"`
	After     jsonAmount       `json:"after"`
	Added     jsonAmount       `json:"added"`
	Freed     jsonAmount       `json:"freed"`
	Kept      jsonAmount       `json:"kept"`
	Resized   int64            `json:"resized_bytes"`
	Change    int64            `json:"change_bytes"`
	Margin    int64            `json:"margin_bytes"`
	Noise     bool             `json:"within_noise"`
	Allocated *int64           `json:"allocated_change_bytes,omitempty"`
}

// WriteJSON writes every stack, changed or not.
func (r *Result) WriteJSON(w io.Writer) error {
	type file struct {
		Path string     `json:"path"`
		Kind model.Kind `json:"kind"`
		Time time.Time  `json:"time"`
	}
	describe := func(f *model.Profile) file { return file{f.File, f.Kind, f.Time.UTC()} }
	document := struct {
		By    string   `json:"by"`
		Notes []string `json:"notes"`
		A     file     `json:"a"`
		B     file     `json:"b"`
		Total jsonRow  `json:"total"`
	}{"stack", r.Notes, describe(r.A), describe(r.B), r.jsonRow(&r.Total)}
	if r.ByBlock {
		document.By = "block"
	}
	head, err := indented(document, "")
	if err != nil {
		return err
	}
	// A row at a time: with their functions spelled out, the rows can be very large.
	// A bufio.Writer keeps its first error for Flush.
	out, separator := bufio.NewWriter(w), ""
	fmt.Fprintf(out, "%s,\n  \"stacks\": [", bytes.TrimSuffix(head, []byte("\n}")))
	for _, row := range r.Rows {
		text, err := indented(r.jsonRow(row), "    ")
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "%s\n    %s", separator, text)
		separator = ","
	}
	out.WriteString("\n  ]\n}\n")
	return out.Flush()
}

func indented(value any, prefix string) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetIndent(prefix, "  ")
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return bytes.TrimSpace(text.Bytes()), err
}

func (r *Result) jsonRow(row *Row) jsonRow {
	round := func(x float64) int64 { return int64(math.Round(x)) }
	amount := func(e aggregate.Estimate) jsonAmount { return jsonAmount{round(e.Bytes), round(e.Objects)} }
	encoded := jsonRow{
		Memory: row.Memory(), Hint: row.isHint(), Functions: row.Functions(), Before: amount(row.Before), After: amount(row.After),
		Added: amount(row.Added), Freed: amount(row.Freed), Kept: amount(row.Kept),
		Resized: round(row.Resized), Change: round(row.Change()), Margin: round(row.Margin()), Noise: row.Noise(),
	}
	if row.Frames != nil {
		encoded.StackID, encoded.Comm, encoded.Thread, encoded.Function = row.Hex(), row.Process.Comm, row.Thread, row.Head().Function
	}
	if r.hasAllocated() {
		encoded.Allocated = new(round(row.AllocatedChange()))
	}
	return encoded
}

// WriteProfile writes a gzipped pprof with the added, freed and kept objects and space of each stack, and its change.
func (r *Result) WriteProfile(w io.Writer) error {
	builder := pprofile.NewBuilder(&aggregate.Snapshot{Time: r.B.Time, Interval: r.B.Interval}, append(slices.Clone(model.DiffMeasures), model.Changed)...)
	for _, row := range r.Rows {
		if row.Added.Objects+row.Freed.Objects+row.Kept.Objects+row.Added.Bytes+row.Freed.Bytes+row.Kept.Bytes+math.Abs(row.Change()) == 0 {
			continue
		}
		labels := labelset.Set{"stack_id": row.Hex()}
		if row.Process.Comm != "" {
			labels["comm"] = row.Process.Comm
		}
		if row.Thread != "" && row.Thread != model.NoThread {
			labels[labelset.Thread] = row.Thread
		}
		if row.Memory() != "" {
			labels[labelset.Memory.Name] = string(row.Memory())
		}
		sample := builder.Add(row.names, &row.Row)
		pprofile.Label(sample, 0, labels)
		pprofile.LabelDeviation(sample, row.Changed)
	}
	p, err := builder.Profile(pprofile.ComparedComment(r.compared()))
	if err != nil {
		return err
	}
	for _, note := range r.Notes {
		p.Comments = append(p.Comments, "allocprof: "+note)
	}
	_, err = pprofile.Write(w, p)
	return err
}
