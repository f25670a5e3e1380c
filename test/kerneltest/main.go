// Kerneltest runs the integration tests in QEMU, on Debian's kernels. docs/kernels.md describes it.
//
// It is also the guest's C compiler: under a compiler's name it hands the job to the host.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

func main() {
	var err error
	if name := filepath.Base(os.Args[0]); slices.Contains(compilers, name) {
		err = compileOnHost(name, os.Args[1:])
	} else {
		err = run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "kerneltest:", err)
		os.Exit(1)
	}
}

func run() error {
	var asked []suite
	flag.Func("run", "run these `FOLDER=PATTERN,...` tests in place of the usual ones; may be repeated", func(value string) error {
		folder, patterns, _ := strings.Cut(value, "=")
		asked = append(asked, suite{filepath.Clean(folder), strings.Split(patterns, ",")})
		return nil
	})
	short := flag.Bool("short", false, "run the few tests that CI does")
	timeout := flag.Duration("timeout", 20*time.Minute, "give up on a guest after this long")
	var guestOptions options
	flag.IntVar(&guestOptions.cpuCount, "cpus", 2, "give each guest this many CPUs")
	flag.BoolVar(&guestOptions.countsInstructions, "icount", false, "advance the guest's clock by 1 ns for each instruction")
	flag.StringVar(&guestOptions.binary, "allocprof", "", "test this `binary` instead of building one")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "Usage, from the top of the repository: go run ./test/kerneltest [flags] KERNEL...")
		flag.PrintDefaults()
	}
	flag.Parse()
	chosen, err := kernelsNamed(flag.Args())
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	top, err := os.Getwd()
	if err != nil {
		return err
	}
	work, err := os.MkdirTemp("", "kerneltest")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)

	// Guests share what is fetched and built, so they are prepared in turn. They then run side by side.
	failures, turns := make([]error, len(chosen)), make(chan struct{}, runtime.NumCPU())
	var running sync.WaitGroup
	for i, k := range chosen {
		g := &guest{kernel: k, top: top, work: filepath.Join(work, fmt.Sprint(i)), suites: k.suites(), timeout: *timeout, options: guestOptions}
		if asked != nil {
			g.suites = asked
		} else if *short {
			g.suites = k.shortSuites()
		}
		turns <- struct{}{}
		image, initramfs, err := g.prepare(ctx)
		running.Go(func() {
			defer func() { <-turns }()
			began, summary := time.Now(), ""
			if err == nil {
				summary, err = g.test(ctx, image, initramfs)
			}
			if err != nil {
				failures[i] = fmt.Errorf("%s: %w", k.name(), err)
				return
			}
			fmt.Printf("ok  %s: %s, in %s\n", k.name(), summary, time.Since(began).Round(time.Second))
		})
	}
	running.Wait()
	return cmp.Or(context.Cause(ctx), errors.Join(failures...))
}
