package labels

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/model/labelset"
)

// perProcess are the labels that only a process can give. service_name is not among them:
// whoever profiles one service may name it.
var perProcess = []string{"executable", "systemd_unit", "container_id", "namespace", "pod"}

// Fixed holds the labels of a repeated flag, each given as name=value, with commas between several.
type Fixed map[string]string

// Set implements flag.Value.
func (f *Fixed) Set(text string) error {
	if *f == nil {
		*f = Fixed{}
	}
	for pair := range strings.SplitSeq(text, ",") {
		name, value, ok := strings.Cut(pair, "=")
		name, value = strings.TrimSpace(name), strings.TrimSpace(value)
		switch earlier, repeated := (*f)[name]; {
		case !ok:
			return fmt.Errorf("label %q: write name=value, with no comma in the value", pair)
		case slices.Contains(perProcess, name):
			return fmt.Errorf("label %q: allocprof uses this name itself: choose another", name)
		case repeated && earlier != value:
			return fmt.Errorf("label %q: given as both %q and %q: keep one", name, earlier, value)
		}
		if err := labelset.Check(map[string]string{name: value}); err != nil {
			return err
		}
		(*f)[name] = value
	}
	return nil
}

// String implements flag.Value.
func (f Fixed) String() string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(f)) {
		pairs = append(pairs, name+"="+f[name])
	}
	return strings.Join(pairs, ",")
}
