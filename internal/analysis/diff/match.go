package diff

import (
	"hash/maphash"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
)

// matcher finds the Row that a row of either profile counts in.
type matcher struct {
	*Result
	rows map[rowKey]*Row
	keys map[*aggregate.Stack]stackKey
	// sameLines has the paths whose line numbers did not move between two runs.
	sameLines map[stackKey]bool
	processes map[string]*model.Process
	// moved names the stacks whose line has moved.
	moved    *model.Namer
	threadOf func(*model.Row) string
}

// stackKey is, within a run, a stack's ID and a hash of its offsets. A new build has other IDs, so
// between runs it is the stack's group, a hash of its functions, and one of its lines if they are the same.
type stackKey struct {
	group       model.Key
	path, place uint64
}

func (k stackKey) anywhere() stackKey { return stackKey{group: k.group, path: k.path} }

type rowKey struct {
	stackKey
	comm, thread string
}

var seed = maphash.MakeSeed()

func newMatcher(r *Result) *matcher {
	m := &matcher{Result: r, rows: map[rowKey]*Row{}, keys: map[*aggregate.Stack]stackKey{}, processes: map[string]*model.Process{}}
	if r.ByThread {
		m.threadOf = (&model.Profile{Rows: slices.Concat(r.A.Rows, r.B.Rows)}).ThreadNames()
	}
	if !r.sameRun {
		m.matchBuilds()
	}
	return m
}

func (m *matcher) matchBuilds() {
	keyBefore, keyAfter := model.MatchBuilds(m.A.Rows, m.B.Rows)
	places := [2]map[stackKey]map[uint64]bool{{}, {}}
	for side, p := range []*model.Profile{m.A, m.B} {
		groupOf := []func(*model.Row) model.Key{keyBefore, keyAfter}[side]
		for i := range p.Rows {
			key, known := m.keys[p.Rows[i].Site.Stack]
			if !known {
				key = keyByNames(&p.Rows[i], groupOf(&p.Rows[i]))
				m.keys[p.Rows[i].Site.Stack] = key
			}
			if places[side][key.anywhere()] == nil {
				places[side][key.anywhere()] = map[uint64]bool{}
			}
			places[side][key.anywhere()][key.place] = true
		}
	}
	m.sameLines, m.moved = map[stackKey]bool{}, model.NewNamer(nil)
	for _, side := range places {
		for path := range side {
			m.sameLines[path] = within(places[0][path], places[1][path]) || within(places[1][path], places[0][path])
		}
	}
}

func within(part, whole map[uint64]bool) bool {
	for key := range part {
		if !whole[key] {
			return false
		}
	}
	return true
}

func keyByNames(row *model.Row, group model.Key) stackKey {
	var functions, lines maphash.Hash
	functions.SetSeed(seed)
	lines.SetSeed(seed)
	for _, frame := range row.Frames {
		maphash.WriteComparable(&functions, frame.Function)
		maphash.WriteComparable(&lines, frame.Line)
	}
	return stackKey{group, functions.Sum64(), lines.Sum64()}
}

// keyByID has the offsets too: in older files, stacks that differ only in generated code have one ID.
func keyByID(stack *aggregate.Stack) stackKey {
	var offsets maphash.Hash
	offsets.SetSeed(seed)
	for _, frame := range stack.Frames {
		maphash.WriteComparable(&offsets, frame.Offset)
	}
	return stackKey{path: stack.ID, place: offsets.Sum64()}
}

// row names a new Row after the first that it is asked for.
func (m *matcher) row(p *model.Profile, from *model.Row) *Row {
	stack, known := m.keys[from.Site.Stack]
	if !known {
		stack = keyByID(from.Site.Stack)
		m.keys[from.Site.Stack] = stack
	}
	if !m.sameRun && !m.sameLines[stack.anywhere()] {
		stack = stack.anywhere()
	}
	key := rowKey{stackKey: stack}
	if m.byComm {
		key.comm = from.Process.Comm
	}
	if m.ByThread {
		key.thread = m.threadOf(from)
	}
	row := m.rows[key]
	if row == nil {
		row = &Row{Row: model.Row{Process: m.process(key.comm), Site: aggregate.Site{Thread: key.thread}}}
		m.nameAfter(row, p, from)
		m.rows[key], m.Rows = row, append(m.Rows, row)
	}
	return row
}

func (m *matcher) process(comm string) *model.Process {
	if m.processes[comm] == nil {
		m.processes[comm] = &model.Process{}
		m.processes[comm].Comm = comm
		m.Result.processes = append(m.Result.processes, m.processes[comm])
	}
	return m.processes[comm]
}

func (m *matcher) nameAfter(row *Row, p *model.Profile, from *model.Row) {
	row.Stack, row.Site.Stack, row.names = from.Stack, from.Site.Stack, p.Names
	if group := m.keys[from.Site.Stack].group; !m.sameRun && group != from.Key() {
		row.Stack, row.Site.Stack = m.moved.Rekey(p.Names, from, group)
		row.names = m.moved
	}
}

// eachBlock visits the blocks of a snapshot, each with its Row.
func (m *matcher) eachBlock(p *model.Profile, visit func(*model.Process, aggregate.Block, func() *Row)) {
	type site struct {
		process *model.Process
		stack   *aggregate.Stack
		thread  string
	}
	sites := map[site]*model.Row{}
	for i := range p.Rows {
		sites[site{p.Rows[i].Process, p.Rows[i].Site.Stack, p.Rows[i].Thread}] = &p.Rows[i]
	}
	for _, process := range p.Processes {
		for _, block := range process.Blocks {
			// A filter leaves out rows, and not their blocks.
			if from := sites[site{process, block.Stack, block.Thread}]; from != nil {
				visit(process, block, func() *Row { return m.row(p, from) })
			}
		}
	}
}

func (m *matcher) matchBlocks() {
	type placed struct {
		row    *Row
		weight aggregate.Estimate
		kept   bool
	}
	// B goes first, so that rows have the later names, which may be better.
	later := map[uint64]*placed{}
	var inOrder []*placed
	m.eachBlock(m.B, func(_ *model.Process, block aggregate.Block, row func() *Row) {
		later[block.ID] = &placed{row: row(), weight: block.Estimate()}
		inOrder = append(inOrder, later[block.ID])
	})
	m.eachBlock(m.A, func(process *model.Process, block aggregate.Block, find func() *Row) {
		weight := block.Estimate()
		if m.leaveOut(process, weight) {
			return
		}
		row, now := find(), later[block.ID]
		row.Before = row.Before.Plus(weight)
		if now == nil {
			row.Freed = row.Freed.Plus(weight)
			row.Changed.Variance += weight.Variance
			return
		}
		// A block that stayed as it was has the same error on both sides, and adds no noise.
		if now.kept = true; now.row != row || now.weight != weight {
			row.Resized, row.Changed.Variance = row.Resized-weight.Bytes, row.Changed.Variance+weight.Variance
			now.row.Resized, now.row.Changed.Variance = now.row.Resized+now.weight.Bytes, now.row.Changed.Variance+now.weight.Variance
		}
	})
	for _, now := range inOrder {
		row := now.row
		if row.After = row.After.Plus(now.weight); now.kept {
			row.Kept = row.Kept.Plus(now.weight)
		} else {
			row.Added, row.Changed.Variance = row.Added.Plus(now.weight), row.Changed.Variance+now.weight.Variance
		}
	}
}

func (m *matcher) matchStacks() {
	// A cell is a Row's part in one thread of a run, which has noise of its own.
	type cellKey struct {
		row    *Row
		pid    int
		thread string
	}
	type cell struct {
		row             *Row
		held, allocated [2]float64
	}
	var cells []*cell
	cellOf, largest := map[cellKey]*cell{}, map[*Row]float64{}
	for _, side := range []int{1, 0} {
		p := []*model.Profile{m.A, m.B}[side]
		for i := range p.Rows {
			from := &p.Rows[i]
			if m.Measure.OfPages != (from.Memory() != "") {
				continue
			}
			row, held := m.row(p, from), *m.Measure.Of(from)
			if side == 0 && m.leaveOut(from.Process, held) {
				held = aggregate.Estimate{}
			}
			if m.Measure.OfPages && held.Bytes != 0 {
				row.copiedChange += []float64{-from.Copied, from.Copied}[side]
			}
			sum, allocated := &row.Before, &row.allocatedBefore
			if side == 1 {
				sum, allocated = &row.After, &row.allocatedAfter
			}
			if *sum = sum.Plus(held); m.hasAllocated() {
				*allocated += from.Allocated.Bytes
			}
			if side == 1 && held.Bytes > largest[row] {
				largest[row] = held.Bytes
				m.nameAfter(row, p, from)
			}
			key := cellKey{row, from.Process.PID, from.Thread}
			if cellOf[key] == nil {
				cellOf[key] = &cell{row: row}
				cells = append(cells, cellOf[key])
			}
			cellOf[key].held[side] += held.Variance
			cellOf[key].allocated[side] += from.Allocated.Variance
		}
	}
	bounded := m.sameRun && m.A.Kind == model.KindProfile && m.B.Kind == model.KindProfile
	for _, c := range cells {
		variance := c.held[0] + c.held[1]
		// Within a run, only what was allocated or freed between the two adds noise.
		if allocated := c.allocated[1] - c.allocated[0]; bounded && m.Measure == model.Live && allocated >= 0 && c.held[0] > 0 && c.held[1] > 0 {
			freed := max(allocated-(c.held[1]-c.held[0]), 0)
			variance = min(variance, allocated+freed)
		} else if bounded && m.Measure.Cumulative && c.held[1] >= c.held[0] {
			variance = c.held[1] - c.held[0]
		}
		c.row.Changed.Variance += variance
	}
	for _, row := range m.Rows {
		row.splitNetChange()
	}
}

// splitNetChange counts growth as added and loss as freed, where single blocks cannot be followed.
func (r *Row) splitNetChange() {
	before, after := r.Before, r.After
	r.Kept = aggregate.Estimate{Bytes: min(before.Bytes, after.Bytes), Objects: min(before.Objects, after.Objects)}
	r.Added = aggregate.Estimate{Bytes: after.Bytes - r.Kept.Bytes, Objects: after.Objects - r.Kept.Objects}
	r.Freed = aggregate.Estimate{Bytes: before.Bytes - r.Kept.Bytes, Objects: before.Objects - r.Kept.Objects}
}
