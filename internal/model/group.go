package model

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/allocprof/allocprof/aggregate"
)

// Key is what the rows of a Group share: the line of their Head, and their kind of memory.
type Key struct {
	Function string
	// File is the module's name where the source is not known.
	File   string
	Line   int
	Memory aggregate.Memory
	// Thread is set only where rows are grouped by it.
	Thread string
}

// Key names the row's Group. It is the same in every process, thread and run of one build. See MatchBuilds for two.
func (r *Row) Key() Key {
	head := r.Head()
	key := Key{Function: head.Function, File: head.File, Line: head.Line, Memory: r.Memory()}
	if key.File == "" && head.Module != "" {
		key.File = path.Base(head.Module)
	}
	return key
}

// Compare is the order of groups whose figures are equal.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(k.Function, other.Function), cmp.Compare(k.File, other.File), cmp.Compare(k.Line, other.Line),
		cmp.Compare(k.Memory, other.Memory), cmp.Compare(k.Thread, other.Thread))
}

// Hex is the key in 16 digits, for links.
func (k Key) Hex() string {
	return fmt.Sprintf("%016x", xxhash.Sum64(fmt.Appendln(nil, k.Function, k.File, k.Line, k.Memory, k.Thread)))
}

// Group is one row of a view: all that was allocated at one line of the user's, by any path, thread or process.
type Group struct {
	// Row has the sums, lifetimes and suspects too, and the stack of the largest member. Its Process
	// stands for all of theirs, as "worker ×20".
	Row
	Key     Key
	Members []*Row
}

// Groups returns the profile's rows as every view lists them, in no order yet: see Top.
func (p *Profile) Groups() []*Group { return GroupBy(p.Rows, (*Row).Key) }

// GroupBy sums the rows that have one key.
func GroupBy(rows []Row, key func(*Row) Key) []*Group {
	members := make([]*Row, len(rows))
	for i := range rows {
		members[i] = &rows[i]
	}
	return group(members, key)
}

func group(rows []*Row, keyOf func(*Row) Key) []*Group {
	var groups []*Group
	byKey := map[Key]*Group{}
	for _, row := range rows {
		key := keyOf(row)
		if byKey[key] == nil {
			byKey[key] = &Group{Key: key}
			groups = append(groups, byKey[key])
		}
		byKey[key].Members = append(byKey[key].Members, row)
	}
	for _, g := range groups {
		g.Row = sum(g.Members)
	}
	return groups
}

// sum needs at least one row.
func sum(rows []*Row) Row {
	if len(rows) == 1 {
		return *rows[0]
	}
	largest := slices.MaxFunc(rows, func(a, b *Row) int {
		return cmp.Or(cmp.Compare(a.Live.Bytes+a.Resident.Bytes, b.Live.Bytes+b.Resident.Bytes),
			cmp.Compare(a.Allocated.Bytes, b.Allocated.Bytes), cmp.Compare(b.ID, a.ID))
	})
	total := Row{Stack: largest.Stack, Origin: largest.Origin, OriginOwner: largest.OriginOwner, Process: together(rows)}
	total.Site.Stack, total.Thread = largest.Site.Stack, largest.Thread
	for _, row := range rows {
		if total.Add(row); row.Thread != total.Thread {
			total.Thread = ""
		}
		if row.Lifetimes != nil {
			total.Lifetimes = cmp.Or(total.Lifetimes, &aggregate.Lifetimes{})
			total.Lifetimes.Ages.Add(row.Lifetimes.Ages)
			total.Lifetimes.Freed.Add(row.Lifetimes.Freed)
		}
		total.addSuspect(row.Suspect)
	}
	return total
}

// addSuspect sums growth over the longest of the windows. The suspect may be nil.
func (r *Row) addSuspect(other *aggregate.Suspect) {
	if other != nil {
		own := cmp.Or(r.Suspect, &aggregate.Suspect{})
		r.Suspect = &aggregate.Suspect{Grown: own.Grown + other.Grown, Over: max(own.Over, other.Over)}
	}
}

// together returns the rows' process, or one that stands for them all.
func together(rows []*Row) *Process {
	first := rows[0].Process
	if !slices.ContainsFunc(rows, func(row *Row) bool { return row.Process != first }) {
		return first
	}
	all, seen := &Process{Exited: true}, map[*Process]bool{}
	all.Comm, all.Hook, all.Partial = first.Comm, first.Hook, true
	for _, row := range rows {
		if p := row.Process; !seen[p] {
			seen[p], all.Count = true, all.Count+max(p.Count, 1)
			all.Exited, all.Partial = all.Exited && p.Exited, all.Partial && p.Partial
			if p.Comm != all.Comm {
				all.Comm = ""
			}
			if p.FollowsBlocks() {
				all.Hook = p.Hook
			}
		}
	}
	return all
}

// Top returns the groups that have a figure, the largest first, whatever its sign.
func Top(groups []*Group, figure func(*Row) float64) []*Group {
	chosen := slices.DeleteFunc(slices.Clone(groups), func(g *Group) bool { return figure(&g.Row) == 0 })
	slices.SortFunc(chosen, func(a, b *Group) int {
		return cmp.Or(byMagnitude(figure, &a.Row, &b.Row), a.Key.Compare(b.Key))
	})
	return chosen
}

func byMagnitude(figure func(*Row) float64, a, b *Row) int {
	return cmp.Compare(math.Abs(figure(b)), math.Abs(figure(a)))
}

// Suspects returns the groups that look like leaks, the fastest growth first.
func Suspects(groups []*Group) []*Group { return Top(groups, LeakRate) }

// JudgeLines returns a process's sites, with the suspects that show only when all the paths to a
// line are taken together.
func JudgeLines(sites []aggregate.Site, names *Namer) []aggregate.Site {
	if !slices.ContainsFunc(sites, func(site aggregate.Site) bool { return site.Lifetimes != nil }) {
		return sites
	}
	sites = slices.Clone(sites)
	lines := map[Key][]*aggregate.Site{}
	for i, site := range sites {
		row := Row{Stack: names.Stack(site.Stack), Site: site}
		key := row.Key()
		lines[key] = append(lines[key], &sites[i])
	}
	for _, paths := range lines {
		if len(paths) > 1 {
			aggregate.JudgeTogether(paths)
		}
	}
	return sites
}

// LeakRate is a suspect's growth in bytes a second, and zero for any other row.
func LeakRate(row *Row) float64 {
	if row.Suspect == nil {
		return 0
	}
	return row.Suspect.Rate()
}

// Paths opens the group: it has a row for each stack that reads differently, the largest figure first.
func (g *Group) Paths(figure func(*Row) float64) []*Row {
	byName := map[uint64][]*Row{}
	for _, row := range g.Members {
		name := row.NameHash()
		byName[name] = append(byName[name], row)
	}
	var paths []*Row
	for rows := range maps.Values(byName) {
		paths = append(paths, new(sum(rows)))
	}
	slices.SortFunc(paths, func(a, b *Row) int { return cmp.Or(byMagnitude(figure, a, b), cmp.Compare(a.ID, b.ID)) })
	return paths
}

// GivesWay is that of the members that have most of the group's pages.
func (g *Group) GivesWay() bool {
	var bytes float64
	for _, row := range g.Members {
		if row.GivesWay() {
			bytes += row.Resident.Bytes
		}
	}
	return bytes > g.Resident.Bytes/2
}
