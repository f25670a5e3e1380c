// Command allocprof is a sampling heap profiler for native Linux programs.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/hook/uprobe/textguard"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/internal/process/pidlist"
)

// version is set by make. Other builds take it from what Go records.
var version string

func init() {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		version = strings.Trim(info.Main.Version, "()") // "(devel)" outside a module's release or repository
	}
}

var subcommands = map[string]func(args []string) error{
	"check":     runCheck,
	"view":      runView,
	"retainers": runRetainers,
	"diff":      runDiff,
}

// usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func main() {
	job.RestoreIgnoredSignals()
	run, args := runProfile, os.Args[1:]
	if len(args) > 0 && args[0] == "help" {
		args = append(args[1:], "-h")
	}
	if len(args) > 0 && subcommands[args[0]] != nil {
		run, args = subcommands[args[0]], args[1:]
	}
	err := run(args)
	textguard.Shutdown()
	if status, ok := err.(job.ExitStatus); ok {
		os.Exit(int(status))
	}
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return
	}
	fmt.Fprintln(os.Stderr, "allocprof:", human.Text(err.Error()))
	if errors.As(err, &usageError{}) || errors.Is(err, pidlist.ErrNotPID) {
		os.Exit(2)
	}
	os.Exit(1)
}
