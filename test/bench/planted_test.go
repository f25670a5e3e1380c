package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// planted is a program with a leak in one function. run profiles it, and returns once allocprof has ended.
type planted struct {
	name, function string
	run            func(t *testing.T) *session
}

var plantedLeaks = []planted{
	{"numpy", "Gallery.remember", plantedNumpy},
	{"A JVM", "Planted.archive", plantedJava},
	{"cgo", "main.rememberKey", plantedCgo()},
	{"cgo, stripped", "main.rememberKey", plantedCgo("-ldflags=-s -w")},
	{"PostgreSQL", "remember_query", plantedPostgres},
	{"Rust", "planted::remember_session", plantedRust("-O")},
	{"Rust with -g", "planted::remember_session", plantedRust("-O", "-g")},
	{"Rust, unoptimised", "planted::remember_session", plantedRust("-g")},
}

var firstRow = regexp.MustCompile(`(?m)^(.*) #1  (.*)$`)

func TestTrialsOfPlantedLeaks(t *testing.T) {
	heading("The summary's first row, with a leak planted:", "Program", "Planted in", "First row")
	for _, leak := range plantedLeaks {
		t.Run(leak.name, func(t *testing.T) {
			summary := testenv.Run(t, *allocprof, "view", "-format", "text", filepath.Join(leak.run(t).Dir, "heap.pb.gz"))
			first := firstRow.FindStringSubmatch(summary)
			if first == nil || !strings.HasPrefix(first[2]+"  ", leak.function+"  ") {
				t.Fatalf("the first row is not %s:\n%s", leak.function, summary)
			}
			t.Log(summary)
			row(leak.name, "`"+leak.function+"`", "`"+strings.Join(strings.Fields(first[0]), " ")+"`")
		})
	}
}

// profileCommand profiles a command to its end.
func profileCommand(t *testing.T, command ...string) *session {
	s := newSession(t, append([]string{"--"}, command...)...)
	s.start(func() { testenv.Start(t, s.Cmd) })
	s.wait()
	return s
}

func plantedJava(t *testing.T) *session {
	classes := t.TempDir()
	testenv.Run(t, "javac", "-d", classes, "testdata/Planted.java")
	return profileCommand(t, testenv.Tool(t, "java"), "-cp", classes, "Planted")
}

func plantedRust(flags ...string) func(*testing.T) *session {
	return func(t *testing.T) *session {
		binary := filepath.Join(t.TempDir(), "planted")
		testenv.Run(t, "rustc", append(flags, "-o", binary, "testdata/planted.rs")...)
		return profileCommand(t, binary)
	}
}

func plantedPostgres(t *testing.T) *session {
	libraries, folder := privateLibraries(t, "libc.so.6", "libstdc++.so.6"), t.TempDir()
	extension := filepath.Join(folder, "audit.so")
	check(t, os.Chmod(folder, 0o755)) // the server gives up root
	testenv.Run(t, "cc", "-O2", "-g", "-shared", "-fPIC", "-o", extension, "testdata/planted_postgres.c")
	pid, client := startPostgres(t, "LD_LIBRARY_PATH="+libraries)
	s := attach(t, "", pid)
	testenv.Run(t, "env", client("psql", "-v", "ON_ERROR_STOP=1",
		"-c", fmt.Sprintf("CREATE FUNCTION audit() RETURNS bool LANGUAGE C AS '%s'", extension),
		"-c", "SELECT count(*) FROM generate_series(1, 300000) WHERE audit()")...)
	s.stop()
	return s
}
