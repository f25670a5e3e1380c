package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/testenv"
)

// terminal is an 80x24 pseudo-terminal, whose screen a private tmux server keeps.
type terminal struct {
	t      *testing.T
	folder string
}

// inTerminal runs a shell command. After it, the screen says how it ended and whether the
// terminal's modes are as they were.
func inTerminal(t *testing.T, format string, args ...any) *terminal {
	t.Helper()
	term := &terminal{t, t.TempDir()}
	script := `before=$(stty -g); ` + fmt.Sprintf(format, args...) +
		`; status=$?; [ "$before" = "$(stty -g)" ] && modes=restored || modes=changed; echo "$modes, status $status"; read line`
	term.tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", term.folder, "sh", "-c", script)
	t.Cleanup(func() { exec.Command("tmux", "-S", filepath.Join(term.folder, "s"), "kill-server").Run() })
	return term
}

func (term *terminal) tmux(args ...string) string {
	term.t.Helper()
	return testenv.Run(term.t, "tmux", append([]string{"-u", "-f", "/dev/null", "-S", filepath.Join(term.folder, "s")}, args...)...)
}

func (term *terminal) press(keys ...string) { term.tmux(append([]string{"send-keys"}, keys...)...) }

// await returns the screen once it matches a pattern.
func (term *terminal) await(pattern string) (screen string) {
	term.t.Helper()
	wanted, found := regexp.MustCompile(pattern), false
	defer func() {
		if !found {
			term.t.Logf("the screen:\n%s", screen)
		}
	}()
	testenv.Eventually(term.t, pattern, func() bool {
		screen = term.tmux("capture-pane", "-p")
		found = wanted.MatchString(screen)
		if !found && strings.Contains(screen, ", status ") {
			term.t.Fatalf("the command ended before the screen showed %s", pattern)
		}
		return found
	})
	return screen
}

func (term *terminal) hasColour() bool {
	return regexp.MustCompile(`\x1b\[(\d+;)*(3[0-8]|9[0-7])[;m]`).MatchString(term.tmux("capture-pane", "-p", "-e"))
}

func (term *terminal) awaitRestored() {
	term.t.Helper()
	term.await("restored, status 0")
	if modes := term.tmux("display-message", "-p", "#{alternate_on} #{cursor_flag}"); modes != "0 1\n" {
		term.t.Errorf("the alternate screen and the cursor are %q", modes)
	}
}

func TestTerminalViewFindsARealLeak(t *testing.T) {
	term := inTerminal(t, "env -u NO_COLOR %s -p %d -interval 64k", allocprof(t), startLeaky(t))
	screen := term.await(`FUNCTION.*\n.* MiB ± .*LEAK\? open_session`)
	for _, want := range []string{human.Text(hostileComm), "0 drops", "█", "Leak suspect", "handle_request", "w save"} {
		if !strings.Contains(screen, want) {
			t.Errorf("the screen lacks %q:\n%s", want, screen)
		}
	}
	if !term.hasColour() {
		t.Error("the screen has no colour")
	}

	term.tmux("resize-window", "-x", "140", "-y", "40")
	lines := strings.Split(term.await(`^.{120,}drops\n(.*\n){38}q quit`), "\n")
	if width := utf8.RuneCountInString(lines[0]); width != 140 {
		t.Errorf("the top line has %d columns", width)
	}

	term.press("/", "onerror", "Enter")
	term.await(`FUNCTION.*\n.*<img src=x onerror=alert\(1\)>\\x1b\]0;owned.*\n\n`)
	if title := term.tmux("display-message", "-p", "#{pane_title}"); strings.Contains(title, "owned") {
		t.Error("a function's name retitled the terminal")
	}

	term.press("w")
	saved := regexp.MustCompile(`Saved (.*\.pb\.gz)`).FindStringSubmatch(term.await(`Saved .*\.pb\.gz`))[1]
	if readProfile(t, filepath.Join(term.folder, saved)).under("open_session").total("inuse_space") == 0 {
		t.Error("the saved profile lacks the leak")
	}

	term.press("q")
	term.awaitRestored()
	if history := term.tmux("capture-pane", "-p", "-S", "-"); !strings.Contains(history, "Leak suspects") {
		t.Errorf("no summary followed:\n%s", history)
	}
}

func TestTerminalViewWithoutColourEndsWithItsRun(t *testing.T) {
	pid := startLeaky(t)
	term := inTerminal(t, "NO_COLOR=1 %s -p %d -interval 64k", allocprof(t), pid)
	term.await("open_session(?s:.*)q quit")
	if term.await("[▁-█]{2}"); term.hasColour() {
		t.Error("the screen has colour")
	}
	testenv.Run(t, "sh", "-c", fmt.Sprint("kill ", pid))
	term.awaitRestored()
}

func TestPipedOutputIsPlain(t *testing.T) {
	term := inTerminal(t, "%s -p %d -interval 64k -d 1s >out", allocprof(t), startLeaky(t))
	term.awaitRestored()
	if out := testenv.Run(t, "cat", filepath.Join(term.folder, "out")); strings.Contains(out, "\x1b") || !strings.Contains(out, "open_session") {
		t.Errorf("got %q", out)
	}
}
