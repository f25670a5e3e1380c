package model

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/aggregate"
)

// NoThread is where views list the rows whose thread is not known.
const NoThread = "[no thread]"

// HasThreads reports whether any process has samples from threads of several names.
func (p *Profile) HasThreads() bool {
	seen := map[*Process]string{}
	for i := range p.Rows {
		if row := &p.Rows[i]; row.Thread != "" {
			if other := seen[row.Process]; other != "" && other != row.Thread {
				return true
			}
			seen[row.Process] = row.Thread
		}
	}
	return false
}

// ThreadNames returns the name under which a view lists a row's thread: that of its pool, as
// "worker-*", if the profile has several of that pool, and else its own.
func (p *Profile) ThreadNames() func(*Row) string {
	names, pools := map[string]string{}, map[string]int{}
	for i := range p.Rows {
		if thread := p.Rows[i].Thread; thread != "" && names[thread] == "" {
			names[thread] = aggregate.ThreadPool(thread)
			pools[names[thread]]++
		}
	}
	for thread, pool := range names {
		if pools[pool] == 1 {
			names[thread] = thread
		}
	}
	return func(row *Row) string { return cmp.Or(names[row.Thread], NoThread) }
}

// Threads sums the rows of each thread or pool, whose name is the Key's Thread.
func (p *Profile) Threads() []*Group {
	name := p.ThreadNames()
	return GroupBy(p.Rows, func(row *Row) Key { return Key{Thread: name(row)} })
}

// Threads is the profile's, for the members of one group. name is from ThreadNames.
func (g *Group) Threads(name func(*Row) string) []*Group {
	return group(g.Members, func(row *Row) Key { return Key{Thread: name(row)} })
}

// Rows is the profile's Groups, for the members of one of its Threads.
func (g *Group) Rows() []*Group { return group(g.Members, (*Row).Key) }

// GroupByThread is Groups, with a group for each thread or pool at each line.
func (p *Profile) GroupByThread() []*Group {
	name := p.ThreadNames()
	return GroupBy(p.Rows, func(row *Row) Key {
		key := row.Key()
		key.Thread = name(row)
		return key
	})
}

// OnlyThread returns the part of the profile that is from a thread, a pool, or the threads that match a
// pattern such as "io*". It has no account, as the kernel counts no memory by thread. If nothing
// matches, the part is empty, and the error lists the threads that there are.
func (p *Profile) OnlyThread(pattern string) (*Profile, error) {
	part, on, copies := *p, p.matcher(pattern), map[*Process]*Process{}
	part.Thread, part.Filtered, part.Processes, part.Rows = pattern, true, nil, nil
	for _, whole := range p.Processes {
		process := *whole
		process.Account = nil
		process.Blocks = slices.DeleteFunc(slices.Clone(whole.Blocks), func(b aggregate.Block) bool { return !on(b.Thread) })
		copies[whole], part.Processes = &process, append(part.Processes, &process)
	}
	pool, pooled := aggregate.ThreadPool(pattern), false
	for _, row := range p.Rows {
		if on(row.Thread) {
			row.Process = copies[row.Process]
			part.Rows = append(part.Rows, row)
		} else if row.Thread == pool || row.Thread == aggregate.OtherThreads {
			pooled = true
		}
	}
	if pooled {
		part.Comments = append(slices.Clip(p.Comments), fmt.Sprintf("There were too many threads to tell apart, so more of %s may be under %s or %s",
			pattern, pool, aggregate.OtherThreads))
	}
	if len(part.Rows) == 0 {
		return &part, fmt.Errorf("no sample is from a thread %q: %s", pattern, p.threadChoices())
	}
	return &part, nil
}

// matcher takes the name of a pool for that pool alone: "worker-*" leaves out "worker-io", as the list of threads does.
func (p *Profile) matcher(pattern string) func(thread string) bool {
	isPool := slices.ContainsFunc(p.Rows, func(row Row) bool { return aggregate.ThreadPool(row.Thread) == pattern })
	// A thread's name is no path, so * takes a slash too.
	unslashed := strings.NewReplacer("/", "\x00").Replace
	return func(thread string) bool {
		thread = cmp.Or(thread, NoThread)
		if thread == pattern || isPool {
			return thread == pattern || aggregate.ThreadPool(thread) == pattern
		}
		matched, _ := path.Match(unslashed(pattern), unslashed(thread))
		return matched
	}
}

func (p *Profile) threadChoices() string {
	const most = 20
	var names []string
	for _, thread := range Top(p.Threads(), func(row *Row) float64 { return row.Allocated.Bytes + row.Resident.Bytes + 1 }) {
		if thread.Key.Thread != NoThread && len(names) < most {
			names = append(names, thread.Key.Thread)
		}
	}
	if len(names) == 0 {
		return "this profile names no threads"
	}
	return "choose one of " + strings.Join(names, ", ")
}
