package aggregate

import "fmt"

// ExitKind says how a program ended.
type ExitKind string

const (
	// ExitedNormally is a call of exit, with any code.
	ExitedNormally ExitKind = "exited"
	// Signaled is a fatal signal that the kernel's OOM killer did not send.
	Signaled  ExitKind = "signaled"
	OOMKilled ExitKind = "oom_killed"
	// Execed means that the process went on with another program.
	Execed ExitKind = "exec"
)

// ExitStatus says how a program ended. It is zero while the program runs, and if the status is unknown.
type ExitStatus struct {
	Kind ExitKind `json:"kind"`
	// Code is the exit code, for ExitedNormally.
	Code int `json:"code,omitzero"`
	// Signal is a name such as "SIGKILL", for Signaled and OOMKilled.
	Signal string `json:"signal,omitzero"`
}

// IsKilled reports whether a signal ended the program.
func (s ExitStatus) IsKilled() bool { return s.Kind == Signaled || s.Kind == OOMKilled }

// String is a predicate for the process, such as "was killed by SIGKILL".
func (s ExitStatus) String() string {
	switch s.Kind {
	case ExitedNormally:
		return fmt.Sprintf("exited with status %d", s.Code)
	case Signaled:
		return "was killed by " + s.Signal
	case OOMKilled:
		return "was killed by the kernel's OOM killer (" + s.Signal + ")"
	case Execed:
		return "called exec"
	}
	return "exited"
}

// SetExitStatus records how the process ended. Call it before Exit.
func (p *Process) SetExitStatus(status ExitStatus) {
	h := p.lock()
	defer h.mu.Unlock()
	p.exitStatus = status
}
