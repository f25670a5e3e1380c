package holder

import (
	"fmt"
	"strings"

	"github.com/allocprof/allocprof/internal/base/human"
)

const (
	// minShare is how much of the heap a group must retain to have a line, or below Unreachable, of that.
	minShare      = 0.005
	minRoots      = 3
	maxLinesBelow = 12
	callersPerRow = 3
)

// Line is a row of the report.
type Line struct {
	// Depth is 0 for a root.
	Depth int
	// Group is nil where the line sums up More small groups, which retain Rest.
	Group *Group
	Rest  Amount
	More  int
}

// Title is what a line is called.
func (l Line) Title() string {
	switch {
	case l.Group == nil:
		return fmt.Sprintf("(%s more)", human.Count(float64(l.More)))
	case l.Group.Content != "":
		return human.Text(l.Group.Name + ", " + l.Group.Content)
	}
	return human.Text(l.Group.Name)
}

// Details is the text under a line: how each root reaches it, and where it was allocated.
func (l Line) Details() (details []string) {
	if l.Group == nil {
		return nil
	}
	for _, path := range l.Group.Paths {
		details = append(details, "via "+human.Text(path))
	}
	callers := l.Group.Callers()
	for _, site := range callers[:min(len(callers), callersPerRow)] {
		details = append(details, fmt.Sprintf("~ %s allocated at %s", human.Bytes(site.Bytes), human.Text(site.Caller)))
	}
	return details
}

// Lines chooses and orders the rows of the report.
func Lines(roots []*Group) []Line {
	var total Amount
	for _, root := range roots {
		total.Add(root.Retained)
	}
	return appendLines(nil, roots, minShare*total.Bytes, 0)
}

func appendLines(lines []Line, groups []*Group, minBytes float64, depth int) []Line {
	rest := Line{Depth: depth}
	for i, g := range groups {
		minBelow := minBytes
		if g.Name == Unreachable {
			minBelow = minShare * g.Retained.Bytes
		} else if g.Retained.Bytes < minBytes && (depth > 0 || i >= minRoots) || i >= maxLinesBelow {
			rest.Rest.Add(g.Retained)
			rest.More++
			continue
		}
		lines = appendLines(append(lines, Line{Depth: depth, Group: g}), g.Holds, minBelow, depth+1)
	}
	// With no line beside it, the rest is what the holder retains beyond its own.
	if rest.More > 0 && (rest.More < len(groups) || rest.Rest.Bytes >= minBytes) {
		lines = append(lines, rest)
	}
	return lines
}

// Row is a Line in words, as the text report and the page show it.
type Row struct {
	Depth    int      `json:"depth"`
	Title    string   `json:"title"`
	Retained string   `json:"retained"`
	Own      string   `json:"own"`
	Blocks   string   `json:"blocks"`
	Details  []string `json:"details"`
}

// Rows words the Lines. With estimated, every figure has a "~".
func Rows(roots []*Group, estimated bool) (rows []Row) {
	mark := ""
	if estimated {
		mark = "~ "
	}
	for _, line := range Lines(roots) {
		row, retained := Row{Depth: line.Depth, Title: line.Title(), Details: line.Details()}, line.Rest
		if g := line.Group; g != nil {
			retained = g.Retained
			if g.Own.Objects > 0 {
				row.Own, row.Blocks = mark+human.Bytes(g.Own.Bytes), mark+human.Count(g.Own.Objects)
			}
		}
		row.Retained = mark + human.Bytes(retained.Bytes)
		rows = append(rows, row)
	}
	return rows
}

// Report gives the lines of a summary, and the Table below them.
func Report(summary []string, roots []*Group, estimated bool) string {
	return strings.Trim(strings.Join(summary, "\n")+"\n\n"+Table(roots, estimated), "\n") + "\n"
}

// Table gives the Rows as text, or nothing without roots.
func Table(roots []*Group, estimated bool) string {
	if len(roots) == 0 {
		return ""
	}
	var text strings.Builder
	write := func(retained, own, blocks string, depth int, title string) {
		fmt.Fprintf(&text, "%10s %10s %11s  %s%s\n", retained, own, blocks, indent(depth), title)
	}
	write("RETAINED", "OWN", "BLOCKS", 0, "HOLDER, AND WHAT IT HOLDS")
	for _, row := range Rows(roots, estimated) {
		write(row.Retained, row.Own, row.Blocks, row.Depth, row.Title)
		for _, detail := range row.Details {
			write("", "", "", row.Depth+1, detail)
		}
	}
	return text.String()
}

func indent(depth int) string { return strings.Repeat("  ", depth) }
