package main

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestFlagsReachTheOptions(t *testing.T) {
	o, err := parseOptions(strings.Fields("-p 1 -interval 4k --d=2d -budget 2% -p 2,3"))
	if err != nil || o.config.Interval != 4096 || o.duration != 48*time.Hour || o.config.Budget != 0.02 || o.processes.String() != "1,2,3" {
		t.Errorf("got %+v, %v", o, err)
	}
}

func TestARefusalSaysWhatIsAllowed(t *testing.T) {
	for args, want := range map[string]string{
		"-d 1w": "in ms, s, m, h or d", "-max-rate -1": "from 0", "-all": "in one way", "-- true": "in one way",
		"-push-user me": "without -push or -otlp:", "-every 1s": "without -snapshots:", "-include sh": "without -all:",
	} {
		if _, err := parseOptions(strings.Fields("-p 1 " + args)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}

func TestAProfileDoesNotShareACommandsStream(t *testing.T) {
	for args, refused := range map[string]bool{
		"-o - -- true": true, "-o /dev/stdout -- true": true, "-o - -p 1": false, "-o /dev/null -- true": false, "-- true": false,
	} {
		if _, err := parseOptions(strings.Fields(args)); (err != nil) != refused {
			t.Errorf("%s: got %v", args, err)
		}
	}
}

func TestACommandKeepsItsOwnFlags(t *testing.T) {
	o, err := parseOptions(strings.Fields("-d 1s -- grep -h -- -p"))
	if err != nil || !slices.Equal(o.command, strings.Fields("grep -h -- -p")) {
		t.Errorf("got %+v, %v", o, err)
	}
}

func TestEveryFlagIsInTheManuals(t *testing.T) {
	flags := newFlags("allocprof", "")
	defaultOptions().define(flags)
	for path, spell := range map[string]func(string) string{
		"../../docs/cli.md":      func(name string) string { return "`-" + name },
		"../../docs/allocprof.1": func(name string) string { return strings.ReplaceAll(" -"+name, "-", `\-`) },
	} {
		manual, err := os.ReadFile(path)
		flags.VisitAll(func(f *flag.Flag) {
			if !strings.Contains(string(manual), spell(f.Name)) {
				t.Errorf("%s lacks -%s (%v)", path, f.Name, err)
			}
		})
	}
}

func TestAPathThatIsNoProfileGetsARemedy(t *testing.T) {
	folder := t.TempDir()
	for path, want := range map[string]string{folder: "name the files in it", filepath.Join(folder, "none"): "check the path"} {
		for _, command := range []string{"diff", "view"} {
			if err := subcommands[command]([]string{path, path}); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s %s: got %v, want %q", command, path, err, want)
			}
		}
	}
}

func TestViewRefusesFlagsThatWouldLoseSomething(t *testing.T) {
	path := filepath.Join(t.TempDir(), "heap.pb.gz")
	if err := os.WriteFile(path, nil, 0o644); err != nil {
		t.Fatal(err)
	}
	for want, args := range map[string][]string{
		"would replace":         {"-format", "text", "-o", path, path},
		"-listen has no effect": {"-format", "text", "-listen", "localhost:8080", path},
	} {
		if err := runView(args); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("view %q: got %v, want %q", args, err, want)
		}
	}
}
