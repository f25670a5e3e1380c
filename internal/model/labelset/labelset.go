// Package labelset turns processes into the labels that profiles, metrics and pushes carry.
package labelset

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/prometheus/common/model"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
)

// maxValue is the longest value, in bytes, of a label that a target chooses.
const maxValue = 256

// reserved are the names that allocprof's own series and samples use.
var reserved = []string{
	"allocator", "born", "cause", "comm", "coverage", "function", "hook", "id", "le", "mechanism", "part", "pid",
	"quantile", "reason", "result", "size", "stack", "table", "version",
}

// StackLabel is a label of a stack, where the others are of its process. An empty value is no label.
type StackLabel struct {
	Name string
	Get  func(*aggregate.Stack) string
	Set  func(*aggregate.Stack, string)
}

// StackLabels is the table of them. Each is written to files and JSON, and read back.
var StackLabels = []*StackLabel{
	{"stack_id", (*aggregate.Stack).Label, func(s *aggregate.Stack, value string) {
		// Another tool's label of this name may be no ID of ours, and then counts as absent.
		if id, err := strconv.ParseUint(value, 16, 64); err == nil {
			s.ID = id
		}
	}},
	Memory,
}

// Memory is the kind of a stack's pages. Earlier releases allowed a fixed label of its name, which
// therefore stays allowed, and gives way on pages.
var Memory = &StackLabel{"memory", func(s *aggregate.Stack) string { return string(s.Memory) }, func(s *aggregate.Stack, value string) {
	if aggregate.Memory(value).IsValid() {
		s.Memory = aggregate.Memory(value)
	}
}}

// Thread is the label of a sample's thread, which only files have. As with Memory, a fixed label of its name stays allowed.
const Thread = "thread"

// IsStackLabel reports whether a sample's label is one of StackLabels, and not one of its process.
func IsStackLabel(name, value string) bool {
	if name == Memory.Name {
		var stack aggregate.Stack
		Memory.Set(&stack, value)
		return stack.Memory != ""
	}
	return slices.ContainsFunc(StackLabels, func(label *StackLabel) bool { return label.Name == name })
}

// Set holds label values by name. None is empty, and all are printable UTF-8.
type Set map[string]string

// Of returns the labels of a process, without its PID. Fixed labels win over the process's own.
func Of(info aggregate.ProcessInfo, fixed map[string]string) Set {
	set := Set{"comm": Value(cmp.Or(info.Comm, "unknown"))}
	for _, labels := range []map[string]string{info.Labels, fixed} {
		for name, value := range labels {
			if value != "" {
				set[name] = Value(value)
			}
		}
	}
	if info.Partial {
		set["coverage"] = "partial"
	}
	return set
}

// Cache works each set out once, for processes that share their map of labels. Its sets must not be changed.
type Cache struct {
	Fixed map[string]string
	known map[cacheKey]keyedSet
}

type cacheKey struct {
	comm    string
	partial bool
	labels  unsafe.Pointer
}

type keyedSet struct {
	Set
	key string
}

// Of is the function of that name, with the set's Key.
func (c *Cache) Of(info aggregate.ProcessInfo) (set Set, key string) {
	id := cacheKey{info.Comm, info.Partial, reflect.ValueOf(info.Labels).UnsafePointer()}
	known, ok := c.known[id]
	if !ok {
		if c.known == nil {
			c.known = map[cacheKey]keyedSet{}
		}
		known.Set = Of(info, c.Fixed)
		known.key = known.Key()
		c.known[id] = known
	}
	return known.Set, known.key
}

// Service is the set's service_name, or else its comm.
func (s Set) Service() string { return cmp.Or(s["service_name"], s["comm"]) }

// Key is the same for equal sets, and only for them.
func (s Set) Key() string {
	var key strings.Builder
	for _, name := range slices.Sorted(maps.Keys(s)) {
		key.WriteString(name + "\x00" + s[name] + "\x00")
	}
	return key.String()
}

// Value makes untrusted text printable, and cuts it to a length that stores accept.
func Value(text string) string {
	if text = human.Text(text); len(text) > maxValue {
		return strings.ToValidUTF8(text[:maxValue-len("…")], "") + "…"
	}
	return text
}

// Check refuses fixed labels that Prometheus or Pyroscope would, or that clash with our own.
func Check(fixed map[string]string) error {
	for name, value := range fixed {
		switch {
		case !model.LegacyValidation.IsValidLabelName(name) || strings.HasPrefix(name, "__"):
			return fmt.Errorf("label %q: use letters, digits and _, and do not start with a digit or __", name)
		case slices.Contains(reserved, name) || IsStackLabel(name, value):
			return fmt.Errorf("label %q: allocprof uses this name itself: choose another", name)
		case value == "" || value != Value(value):
			return fmt.Errorf("label %q: give it a value of 1 to %d printable bytes", name, maxValue)
		}
	}
	return nil
}
