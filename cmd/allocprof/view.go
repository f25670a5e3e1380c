package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"time"

	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/internal/sink/access"
	"github.com/allocprof/allocprof/internal/sink/output"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/internal/ui/web"
)

const viewUsage = `
allocprof view shows saved profiles, snapshots, diffs and retainer files. It needs no root.

Usage:
  allocprof view [flags] FILE...

Examples:
  allocprof view heap.pb.gz                    serve the page, and print its address
  allocprof view snapshots/*                   several files, on one timeline
  allocprof view -o report.html heap.pb.gz     one self-contained page, to attach to a ticket
  allocprof view -format text heap.pb.gz       the summary
  allocprof view -format folded -measure allocated heap.pb.gz
`

const anyLocalPort = "127.0.0.1:0"

func runView(args []string) error {
	flags := newFlags("view", viewUsage)
	listen := flags.String("listen", anyLocalPort, "serve the page on this `address`; port 0 is any free one")
	path := flags.String("o", "", "write a `file` instead; its extension (.html, .txt, .json, .folded) gives the format")
	var format string
	flags.Var(flagvalue.Choice(&format, "html", "text", "json", "folded"), "format",
		"write this `format`, to standard output unless -o is given: html, text, json or folded")
	measure := flags.String("measure", "", "the `bytes` that folded counts and json sorts by: live (the default), allocated,\n"+
		"peak, short_lived or resident; for a diff, change, added, freed or kept")
	var view report.Options
	view.Define(flags)
	files, err := parseFlags(flags, args)
	if err != nil {
		return err
	}

	format = cmp.Or(format, output.FormatOf(*path))
	switch {
	case len(files) == 0:
		return usagef("view: no file: give one that allocprof wrote, as in `allocprof view heap.pb.gz`")
	case *path != "" && format == "":
		return usagef("view -o %s: the name gives no format: end it in .html, .txt, .json or .folded, or give -format", *path)
	case slices.ContainsFunc(files, func(file string) bool { return output.Same(*path, file) }):
		return usagef("-o %s would replace a file that is being shown: choose another name", *path)
	case format != "" && *listen != anyLocalPort:
		return usagef("-listen has no effect with -o or -format: serve the page or write it, not both")
	case len(files) > 1 && format != "" && format != "html":
		return usagef("view: the %s format holds one profile: give one file", format)
	case *measure != "" && format != "folded" && format != "json":
		return usagef("view: -measure is for the folded and json formats: add -format, or choose the measure in the page")
	case view.Frames != 0 && format != "text":
		return usagef("view: -frames is for the text format, as the others have every frame: add -format text, or leave it out")
	case view.ByThread && (format == "" || format == "html"):
		return usagef("view: -by-thread is for the text, json and folded formats: add -format, or choose the thread in the page")
	}

	if err := checkInputs(files); err != nil {
		return err
	}
	reports, err := report.Open(files...)
	if err != nil {
		return err
	}
	for i, r := range reports {
		if reports[i], err = view.Choose(r); err != nil {
			return usagef("view %s: %w", r.File, err)
		}
	}
	if format == "" {
		return serveReports(*listen, reports)
	}
	return writeReports(cmp.Or(*path, "-"), format, *measure, view, reports)
}

func writeReports(path, format, measureName string, view report.Options, reports []*model.Profile) error {
	first := reports[0]
	measure, err := first.Measure(measureName)
	if err != nil {
		return usagef("view %s: %w", first.File, err)
	}
	out, err := output.Create(path)
	if err != nil {
		return err
	}
	return out.Write(func(w io.Writer) error {
		switch format {
		case "text":
			return view.WriteText(w, first)
		case "json":
			return view.WriteJSON(w, first, measure)
		case "folded":
			return view.WriteFolded(w, first, measure)
		}
		return web.WriteReport(w, reports)
	})
}

func serveReports(address string, reports []*model.Profile) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("serve the page: %w: give -listen another address, such as 127.0.0.1:8080", err)
	}
	ctx, stop := job.StopContext()
	defer stop()
	handler, url := access.RequireInvokingUser(address, listener.Addr(), web.FileHandler(reports))
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })

	fmt.Fprintf(os.Stderr, "allocprof: open %s in a browser; Ctrl-C stops\n", url)
	if err := server.Serve(listener); ctx.Err() == nil {
		return fmt.Errorf("serve the page: %w", err)
	}
	return nil
}
