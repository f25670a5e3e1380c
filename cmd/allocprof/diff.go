package main

import (
	"fmt"
	"io"
	"os"

	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/analysis/diff"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/internal/sink/output"
	"github.com/allocprof/allocprof/internal/ui/console"
	"github.com/allocprof/allocprof/internal/ui/report"
)

const diffUsage = `
allocprof diff shows what was added, freed and kept between an earlier heap and a later one.
Two snapshots of one run are compared block by block, and any other files stack by stack.

Usage:
  allocprof diff [flags] A B

Examples:
  curl -so before.pb.gz localhost:9484/snapshot        and later the same for after.pb.gz
  allocprof diff before.pb.gz after.pb.gz
  allocprof diff -o diff.pb.gz before.pb.gz after.pb.gz && allocprof view diff.pb.gz
  allocprof diff -measure peak -fail-over 20% main.pb.gz branch.pb.gz`

// gateFailed is the exit status when the measure grew by more than -fail-over.
const gateFailed = job.ExitStatus(3)

func runDiff(args []string) error {
	flags, layout := newFlags("diff", diffUsage), diff.Layout{Top: 20}
	path := flags.String("o", "", "also write the diff as a gzipped pprof to this `file`")
	asJSON := flags.Bool("json", false, "print every stack as JSON, in place of the table")
	flags.Var(flagvalue.Count(&layout.Top, 0), "top", "the `number` of rows in the table; 0 shows all that changed")
	flags.Var(flagvalue.Count(&layout.Paths, 0), "paths", "open each row to this `number` of the stacks that it sums")
	var rows report.Options
	rows.Define(flags)
	var measure *model.Measure
	flags.Func("measure", "the `name` of what to compare: live, resident, allocated, peak or short_lived (default live)", func(name string) (err error) {
		measure, err = (&model.Profile{Measures: model.HeapMeasures}).Measure(name)
		return err
	})
	var limit *flagvalue.Growth
	flags.Func("fail-over", "exit 3 if the measure grew by more than this `limit`, such as 20% or 50MiB, beyond sampling noise", func(text string) error {
		growth, err := flagvalue.ParseGrowth(text)
		limit = &growth
		return err
	})
	paths, err := parseFlags(flags, args)
	if err != nil {
		return err
	}
	if len(paths) != 2 {
		return usagef("diff compares two files, and got %d: give the earlier one and the later one (see `allocprof diff -h`)", len(paths))
	}
	if err := checkInputs(paths); err != nil {
		return err
	}
	var files [2]*model.Profile
	for i := range files {
		if output.Same(*path, paths[i]) {
			return usagef("-o %s would replace a file that is being compared: choose another name", *path)
		}
		saved, err := exporter.ReadFile(paths[i])
		if err != nil {
			return err
		}
		files[i] = report.FromSaved(paths[i], saved)
	}
	layout.Frames = rows.Frames
	if rows.Thread != "" {
		// A thread that only one file has began or ended in between.
		var errs [2]error
		for i := range files {
			files[i], errs[i] = files[i].OnlyThread(rows.Thread)
		}
		if errs[0] != nil && errs[1] != nil {
			return usagef("diff -thread: %s: %w", files[1].File, errs[1])
		}
	}
	result, err := diff.CompareBy(files[0], files[1], measure, rows.ByThread)
	if err != nil {
		return err
	}
	text := os.Stdout
	if *path != "" {
		file, err := output.Create(*path)
		if err != nil {
			return err
		}
		if err := file.Write(result.WriteProfile); err != nil {
			return err
		}
		if note := output.MisleadingName(*path); note != "" {
			new(console.Console).Logger("text").Warn(note)
		}
		if file.Stream == os.Stdout {
			text = os.Stderr
		}
	}
	if *asJSON {
		err, text = result.WriteJSON(text), os.Stderr
	} else {
		err = result.WriteTable(text, layout)
	}
	if err != nil || limit == nil {
		return err
	}
	return runGate(text, result, *limit)
}

func runGate(w io.Writer, result *diff.Result, limit flagvalue.Growth) error {
	verdict, err := result.Gate(limit)
	if err != nil {
		return err
	}
	fmt.Fprintln(w)
	if err := verdict.Write(w); err != nil || !verdict.Failed {
		return err
	}
	return gateFailed
}
