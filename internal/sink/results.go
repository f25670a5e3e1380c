package sink

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/sink/output"
)

// OpenFile checks that the file of -o, if there is one, can be written.
func (s *Set) OpenFile() (err error) {
	if warning := output.MisleadingName(s.Output); warning != "" {
		s.Log.Warn(warning)
	}
	if s.Output != "" {
		s.File, err = output.Create(s.Output)
	}
	return err
}

func (s *Set) writesUnnamedFile() bool {
	return s.Output == "" && !slices.ContainsFunc(s.outlets, func(e entry) bool { return e.remote })
}

var unfitForName = regexp.MustCompile(`[^\w.-]+`)

func (s *Set) freshName() string {
	return fmt.Sprintf("allocprof-%s-%s.pb.gz", unfitForName.ReplaceAllString(s.Subject, "_"), time.Now().Format("20060102-150405"))
}

// finalFile is where the profile goes at the end, or nil.
func (s *Set) finalFile() *output.File {
	if s.File == nil && s.writesUnnamedFile() {
		return &output.File{Path: s.freshName()}
	}
	return s.File
}

// Beside returns a file named after the profile's, with this before its extension. It is nil if the profile has no name.
func (s *Set) Beside(kind string) *output.File {
	profile := s.finalFile()
	if profile == nil || profile.Stream != nil {
		return nil
	}
	return &output.File{Path: strings.TrimSuffix(profile.Path, ".pb.gz") + "." + kind + ".pb.gz"}
}

func (s *Set) profileOptions() exporter.ProfileOptions {
	health := s.Profiler.Health()
	return exporter.ProfileOptions{Names: s.Profiler, Labels: s.labels, Health: &health, Details: true, Types: exporter.AllTypes}
}

func (s *Set) writeProfile(w io.Writer) error { return s.Profiler.WriteProfile(w, s.labels) }

// SaveNow writes the profile so far under a new name.
func (s *Set) SaveNow() (path string, err error) {
	to := &output.File{Path: s.freshName()}
	return to.Path, to.Write(s.writeProfile)
}

// textStream leaves standard output to a command, or to a profile that goes there.
func (s *Set) textStream() *os.File {
	if s.StdoutTaken || s.File != nil && s.File.Stream == os.Stdout {
		return os.Stderr
	}
	return os.Stdout
}

func (s *Set) writeResults(summary bool) (err error) {
	s.awaitDebugFiles()
	to := s.finalFile()
	if to != nil {
		err = to.Write(s.writeProfile)
	}
	if summary {
		if err := s.View.Summary(s.textStream(), s.Profiler); err != nil {
			s.Log.Warn("cannot print the summary", "error", err)
		}
	}
	for _, problem := range s.Profiler.Symbols().Status().Problems {
		s.Log.Warn(problem.Effect(), "file", problem.Path, "reason", problem.Err)
	}
	if err == nil {
		s.logWritten(to)
	}
	return err
}

// Analysis is a result that has both a pprof and a text form.
type Analysis interface {
	WriteProfile(io.Writer) error
	WriteReport(io.Writer) error
}

// WriteAnalysis prints the report, and writes the profile unless to is nil.
func (s *Set) WriteAnalysis(result Analysis, to *output.File) error {
	if to != nil {
		if err := to.Write(result.WriteProfile); err != nil {
			return err
		}
	}
	if err := result.WriteReport(s.textStream()); err != nil {
		return err
	}
	s.logWritten(to)
	return nil
}

func (s *Set) logWritten(to *output.File) {
	if to != nil && to.Stream == nil {
		s.Log.Info(fmt.Sprintf("wrote %s; open it with `allocprof view` or `go tool pprof`", to.Path))
	}
}

// awaitDebugFiles gives debuginfod a moment to improve the final names.
func (s *Set) awaitDebugFiles() {
	if !s.Debuginfod {
		return
	}
	exporter.Profile(s.Profiler.Snapshot(aggregate.SnapshotOptions{Resident: true, LiveAtExit: true}), s.profileOptions()) // naming starts the downloads; an error recurs in the write
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	s.Profiler.Symbols().Wait(ctx)
}
