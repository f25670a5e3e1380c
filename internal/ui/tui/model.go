package tui

import (
	"slices"

	tea "charm.land/bubbletea/v2"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// screen is what the view shows, and what the keys have made of it.
type screen struct {
	source model.Source
	save   func() (string, error)
	inject func(pid int) error
	// wholeHost is set under -all, where an injection needs a chosen process.
	wholeHost bool
	// report is the part of whole that the query has chosen.
	whole, report *model.Profile
	query
	entries []entry
	account *report.Account

	width, height int
	// The cursor stays on the first row until it is moved, and then follows the entry called followed.
	cursor, firstShown int
	followed           *identity
	// expanded gives the whole screen to the selected stack, from its frame firstFrame.
	expanded   bool
	firstFrame int
	typing     bool
	message    string
}

func newScreen(source model.Source, options Options) *screen {
	m := &screen{source: source, save: options.Save, inject: options.Inject, wholeHost: options.ByProcess, query: query{Options: options.View}}
	if options.ByProcess {
		m.listing = processList
	}
	return m
}

func (m *screen) Init() tea.Cmd { return read(m.source, 0) }

func (m *screen) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	var cmd tea.Cmd
	switch msg := msg.(type) {
	case tea.WindowSizeMsg:
		m.width, m.height = msg.Width, msg.Height
	case reading:
		m.show(msg.report)
		cmd = read(m.source, msg.nextDelay())
		m.list()
	case message:
		m.message = human.Text(string(msg))
	case tea.PasteMsg:
		if m.typing {
			m.setFilter(m.filter + human.Text(msg.Content))
		}
	case tea.KeyPressMsg:
		cmd = m.press(msg)
	}
	rows, _ := m.layout()
	m.firstShown = clamp(min(m.firstShown, len(m.entries)-rows), max(m.cursor-rows+1, 0), m.cursor)
	return m, cmd
}

// show begins with pages on a whole host, where few processes have blocks.
func (m *screen) show(r *model.Profile) {
	first := m.whole == nil
	m.whole = r
	if pages := r.HasOnlyPages() || m.hasBoth() && (m.pages || first && m.listing == processList); pages != m.pages {
		m.pages, m.order = pages, 0
	}
}

func (m *screen) hasBoth() bool {
	return m.whole != nil && len(m.whole.Measures) > 1 && slices.Contains(m.whole.Measures, model.Resident)
}

func (m *screen) press(key tea.KeyPressMsg) tea.Cmd {
	rows, _ := m.layout()
	m.message = ""
	switch name := key.String(); {
	case name == "ctrl+c":
		return tea.Quit
	case m.typing && m.edit(key):
	case name == "q":
		return tea.Quit
	case name == "w":
		m.message = "Saving…"
		return m.saveProfile
	case name == "i" && len(m.listInjectable()) > 0:
		m.message = "Injecting the inline hook…"
		return m.injectInto(m.listInjectable())
	case name == "up" || name == "k":
		m.move(-1)
	case name == "down" || name == "j":
		m.move(1)
	case name == "pgup":
		m.move(-max(rows, 10))
	case name == "pgdown":
		m.move(max(rows, 10))
	case name == "home" || name == "g":
		m.move(-farthest)
	case name == "end" || name == "G":
		m.move(farthest)
	case name == "enter":
		m.open()
	case name == "esc":
		m.back()
	case name == "/":
		m.typing, m.expanded = true, false
	case name == "s":
		m.order = (m.order + 1) % len(m.orders())
		m.restart()
	case name == "m" && m.hasBoth():
		if m.pages, m.order = !m.pages, 0; m.listing == pathList {
			m.listing = rowList
		}
		m.restart()
	case name == "p" || name == "tab":
		m.pid = 0
		m.toggle(processList)
	case name == "t":
		m.Thread = ""
		m.toggle(threadList)
	case name == "T":
		m.ByThread, m.listing = !m.ByThread, rowList
		m.restart()
	}
	return nil
}

func (m *screen) toggle(other listing) {
	if m.listing == other {
		other = rowList
	}
	m.listing = other
	m.restart()
}

const farthest = 1 << 30

// edit applies a key to the filter that is being typed, and reports whether it was one for that.
func (m *screen) edit(key tea.KeyPressMsg) bool {
	switch letters := []rune(m.filter); {
	case key.Code == tea.KeyEnter:
		m.typing = false
	case key.Code == tea.KeyEscape:
		m.typing = false
		m.setFilter("")
	case key.Code == tea.KeyBackspace:
		m.setFilter(string(letters[:max(len(letters)-1, 0)]))
	case key.Text != "":
		m.setFilter(m.filter + human.Text(key.Text))
	default:
		return false
	}
	return true
}

func (m *screen) setFilter(filter string) {
	m.filter = filter
	m.restart()
}

func (m *screen) saveProfile() tea.Msg {
	path, err := m.save()
	if err != nil {
		return message(err.Error())
	}
	return message("Saved " + path)
}

func (m *screen) move(by int) {
	switch selected := m.selected(); {
	case selected == nil:
	case m.expanded:
		_, frames := m.layout()
		m.firstFrame = clamp(m.firstFrame+by, 0, len(m.stackOf(selected).Frames)-frames)
	default:
		m.cursor = clamp(m.cursor+by, 0, len(m.entries)-1)
		m.follow()
	}
}

// open goes from a process or a thread to its rows, from a row to its paths, and from a path to all its frames.
func (m *screen) open() {
	switch selected := m.selected(); {
	case selected == nil:
	case m.listing == processList:
		m.listing, m.pid = rowList, selected.Process.PID
		m.restart()
	case m.listing == threadList:
		m.listing, m.Thread = rowList, selected.key.Thread
		m.restart()
	case m.listing == rowList && !m.expanded && len(m.pathsOf(selected)) > 1:
		m.listing, m.opened = pathList, selected.key
		m.restart()
	default:
		m.expanded, m.firstFrame = !m.expanded, 0
		m.follow()
	}
}

func (m *screen) back() {
	switch {
	case m.expanded:
		m.expanded, m.firstFrame = false, 0
	case m.listing == pathList:
		m.listing, m.followed = rowList, &identity{key: m.opened}
		m.list()
	case m.filter != "":
		m.setFilter("")
	case m.Thread != "":
		m.listing, m.Thread = threadList, ""
		m.restart()
	case m.pid != 0:
		m.listing, m.pid = processList, 0
		m.restart()
	}
}

// restart lists the entries from the top, after a change of query.
func (m *screen) restart() {
	m.followed, m.expanded, m.firstFrame = nil, false, 0
	m.list()
}

func (m *screen) list() {
	if m.whole == nil {
		return
	}
	m.report = m.choose(m.whole)
	m.entries, m.cursor, m.account = m.run(m.report), 0, report.AccountOf(m.report)
	for i := range m.entries {
		if m.followed != nil && m.entries[i].identity == *m.followed {
			m.cursor = i
		}
	}
}

func (m *screen) follow() { m.followed = new(m.entries[m.cursor].identity) }

func (m *screen) selected() *entry {
	if len(m.entries) == 0 {
		return nil
	}
	return &m.entries[m.cursor]
}

// stackOf gives a path's stack, or that of a row's largest path.
func (m *screen) stackOf(e *entry) model.Stack {
	if e.group != nil {
		return m.pathsOf(e)[0].Stack
	}
	return e.Stack
}

func clamp(n, least, most int) int { return max(least, min(n, most)) }
