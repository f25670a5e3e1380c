// Package filter chooses processes by name, executable and cgroup.
package filter

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/process/labels"
)

// Filter allows a process that matches an Include rule, if there are any, and no Exclude rule.
type Filter struct{ Include, Exclude Rules }

// Allows reports whether the process is to be profiled.
func (f Filter) Allows(id labels.Identity) bool {
	return (len(f.Include) == 0 || f.Include.match(id)) && !f.Exclude.match(id)
}

// Rules holds the values of a repeated flag: name=GLOB, exe=GLOB, cgroup=GLOB or a bare name,
// with commas between several.
type Rules []rule

type rule struct {
	text    string
	matches func(labels.Identity) bool
}

func (r Rules) match(id labels.Identity) bool {
	return slices.ContainsFunc(r, func(r rule) bool { return r.matches(id) })
}

// String implements flag.Value.
func (r Rules) String() string {
	var texts []string
	for _, rule := range r {
		texts = append(texts, rule.text)
	}
	return strings.Join(texts, ",")
}

// Set implements flag.Value.
func (r *Rules) Set(list string) error {
	for text := range strings.SplitSeq(list, ",") {
		text = strings.TrimSpace(text)
		matches, err := parse(text)
		if err != nil {
			return fmt.Errorf("rule %q: %w", text, err)
		}
		*r = append(*r, rule{text, matches})
	}
	return nil
}

func parse(text string) (func(labels.Identity) bool, error) {
	kind, glob, hasKind := strings.Cut(text, "=")
	if !hasKind {
		kind, glob = "name", text
	}
	switch {
	case glob == "":
		return nil, fmt.Errorf("it is empty: write name=GLOB, exe=GLOB or cgroup=GLOB")
	case !hasKind && strings.HasPrefix(glob, "/"):
		return nil, fmt.Errorf("a path is not a name: put exe= or cgroup= before it")
	case kind == "name":
		return byName(glob)
	case kind == "exe":
		pattern, err := compilePath(glob, "")
		return func(id labels.Identity) bool { return pattern.MatchString(id.Executable) }, err
	case kind == "cgroup":
		pattern, err := compilePath(strings.TrimSuffix(glob, "/"), "(/.*)?")
		return func(id labels.Identity) bool { return pattern.MatchString(id.Cgroup) }, err
	}
	return nil, fmt.Errorf("%q is not a kind of rule: use name, exe or cgroup", kind)
}

// byName also tries the executable's name, which a process that renames itself keeps.
func byName(glob string) (func(labels.Identity) bool, error) {
	pattern, err := compile("", glob, "")
	literal := glob[:strings.IndexAny(glob+"*", "*?[")]
	return func(id labels.Identity) bool {
		file := path.Base(id.Executable)
		// Of a script with a long name, the cut comm is all that there is to go by.
		isCutScript := len(id.Comm) == labels.MaxComm && !strings.HasPrefix(file, id.Comm)
		return pattern.MatchString(id.Comm) || pattern.MatchString(file) || isCutScript && strings.HasPrefix(literal, id.Comm)
	}, err
}

// compilePath lets a relative glob begin at any folder.
func compilePath(glob, suffix string) (*regexp.Regexp, error) {
	if strings.HasPrefix(glob, "/") {
		return compile("", glob, suffix)
	}
	return compile("(.*/)?", glob, suffix)
}

var globToken = regexp.MustCompile(`(?s)\[[^\]]+\]|.`)

// compile differs from path.Match in that * also matches /, and that a backslash stands for
// itself, as it does in the names of systemd's cgroups.
func compile(prefix, glob, suffix string) (*regexp.Regexp, error) {
	body := globToken.ReplaceAllStringFunc(glob, func(token string) string {
		switch {
		case token == "*":
			return ".*"
		case token == "?":
			return "."
		case token[0] == '[':
			return strings.NewReplacer("[!", "[^", `\`, `\\`).Replace(token)
		}
		return regexp.QuoteMeta(token)
	})
	pattern, err := regexp.Compile("(?s)^" + prefix + body + suffix + "$")
	if err != nil {
		return nil, fmt.Errorf("not a glob: use UTF-8 text with *, ? and sets such as [a-z]")
	}
	return pattern, nil
}
