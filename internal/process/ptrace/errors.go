package ptrace

import (
	"fmt"
	"strings"

	"github.com/allocprof/allocprof/internal/process/proc"
)

func (t *Thread) attachError(err error) error {
	if tracer := t.statusField("TracerPid"); tracer != "" && tracer != "0" {
		return fmt.Errorf("already traced by process %s: detach that debugger first", tracer)
	}
	return fmt.Errorf("ptrace: %w: %s", err, proc.Grant("CAP_SYS_PTRACE"))
}

// statusField returns "" if the status cannot be read.
func (t *Thread) statusField(name string) string {
	status, _ := t.status()
	_, rest, _ := strings.Cut(status, "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}
