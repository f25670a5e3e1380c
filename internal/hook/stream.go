package hook

import (
	"time"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/loader"
)

// Stream brings the events of a hook that does not go through the kernel. The engine takes those of
// one process at a time, to put them in order with the kernel's. It belongs to the engine's reader.
// Times are nanoseconds of CLOCK_MONOTONIC.
type Stream interface {
	// Collect looks for events, and returns how soon it must be called again.
	Collect() time.Duration
	// Read hands over a process's events up to a time in the past; with pid 0, all that were collected.
	Read(pid int, until uint64, to Receiver)
	// End hands over the last events of the programs that a process ran before that time.
	End(pid int, at uint64, to Receiver)
	// Running reports whether a program of the process has a stream, and has neither exited nor called exec.
	Running(pid int) bool
	// Mappings reads the executable mappings of such a program, unless it has unloaded code, so that they
	// may not be those of an earlier sample. It may be called from any goroutine.
	Mappings(pid int) ([]proc.Mapping, error)
	// Close tells every process to stop. It comes after the last Read.
	Close()
}

// Receiver takes a Stream's events. A sample and a free are valid until it returns.
type Receiver interface {
	OnOpened(Opened)
	OnSample(*loader.Sample)
	OnFree(*loader.Freed)
	OnCode(Code)
	OnLost(Lost)
}

// Opened is the first event of a program.
type Opened struct {
	PID, Parent int
	Time        uint64
	Comm        string
	Hook        Traits
	// FromStart says that it has been sampled since its fork or exec, and Execed which of the two.
	FromStart, Execed bool
	// Mappings is as in Code, if the program was asked to send them.
	Mappings []proc.Mapping
}

// Code is a program's own list of its executable mappings. It comes ahead of the samples up to its Time.
type Code struct {
	PID      int
	Time     uint64
	Mappings []proc.Mapping
	// Replaces marks the list's second delivery, after those samples: code that it lacks has been unloaded.
	Replaces bool
}

// Lost stands for the samples that a program could not report.
type Lost struct {
	PID            int
	Bytes, Samples float64
	// Frees says that frees were missed too, and Children that those that it forks from now on have no stream.
	Frees, Children bool
}
