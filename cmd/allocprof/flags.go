package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// newFlags returns a flag set whose -h prints usage, and then the flags.
func newFlags(name, usage string) *flag.FlagSet {
	flags := flag.NewFlagSet(name, flag.ContinueOnError)
	flags.Usage = func() {
		fmt.Fprintf(flags.Output(), "%s\n\nFlags:\n", strings.TrimSpace(usage))
		flags.PrintDefaults()
	}
	return flags
}

// parseFlags takes flags before and after other arguments, up to a "--".
func parseFlags(flags *flag.FlagSet, args []string) (positional []string, err error) {
	var rest []string
	if end := slices.Index(args, "--"); end >= 0 {
		args, rest = args[:end], args[end+1:]
	}
	flags.SetOutput(io.Discard)
	for err = flags.Parse(args); err == nil && flags.NArg() > 0; err = flags.Parse(flags.Args()[1:]) {
		positional = append(positional, flags.Arg(0))
	}
	if errors.Is(err, flag.ErrHelp) {
		flags.SetOutput(os.Stdout)
		flags.Usage()
		return nil, err
	}
	if err != nil {
		return nil, usagef("%v (see `%s -h`)", err, strings.TrimSuffix("allocprof "+flags.Name(), " allocprof"))
	}
	return append(positional, rest...), nil
}

// checkInputs gives the remedy for a path that leads to no saved profile.
func checkInputs(paths []string) error {
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil {
			return fmt.Errorf("read %s: %w: check the path", path, errors.Unwrap(err))
		}
		if info.IsDir() {
			return fmt.Errorf("read %s: it is a folder: name the files in it, as `ls %s` lists them", path, filepath.Join(path, "*.pb.gz"))
		}
	}
	return nil
}
