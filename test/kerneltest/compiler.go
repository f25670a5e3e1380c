package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A compiler would be too slow under emulation, so the guest sends each job to the host over a
// virtio port. The sources and the temporary folder have the same paths on both sides.

var compilers = []string{"gcc", "g++", "musl-gcc"}

const compilerPort = "/dev/compiler" // init.sh makes it

type job struct {
	Compiler, Folder string
	Args             []string
	// Inputs holds the temporary files that Args name.
	Inputs map[string][]byte
}

type result struct {
	Error  string
	Output []byte
}

func (j job) outputPath() string {
	if i := slices.Index(j.Args, "-o"); i >= 0 && i+1 < len(j.Args) {
		return j.Args[i+1]
	}
	return ""
}

// compileOnHost is the guest's side.
func compileOnHost(compiler string, args []string) error {
	j := job{Compiler: compiler, Args: args, Inputs: map[string][]byte{}}
	for _, arg := range args {
		if library, asked := strings.CutPrefix(arg, "-print-file-name="); asked {
			fmt.Println(findLibrary(library))
			return nil
		}
		if data, err := os.ReadFile(arg); err == nil && strings.HasPrefix(arg, os.TempDir()) {
			j.Inputs[arg] = data
		}
	}
	var err error
	if j.Folder, err = os.Getwd(); err != nil {
		return err
	}
	r, err := submit(j)
	if err != nil {
		return err
	}
	if r.Error != "" {
		return errors.New(r.Error)
	}
	return os.WriteFile(j.outputPath(), r.Output, 0o755)
}

// findLibrary answers as gcc does: with the bare name if there is no such library.
func findLibrary(name string) string {
	path := filepath.Join("/usr/lib", architectures[runtime.GOARCH].triplet(), name)
	if _, err := os.Stat(path); err != nil {
		return name
	}
	return path
}

func submit(j job) (r result, err error) {
	// Only one process at a time can open the port.
	turn, err := os.Open(filepath.Dir(compilerPort))
	if err != nil {
		return r, err
	}
	defer turn.Close()
	if err := unix.Flock(int(turn.Fd()), unix.LOCK_EX); err != nil {
		return r, err
	}
	port, err := os.OpenFile(compilerPort, os.O_RDWR, 0)
	if err != nil {
		return r, err
	}
	defer port.Close()
	if err := json.NewEncoder(port).Encode(j); err != nil {
		return r, err
	}
	err = json.NewDecoder(port).Decode(&r)
	return r, err
}

// serveCompiler is the host's side. It returns when the guest is gone.
func (g *guest) serveCompiler(ctx context.Context, port io.ReadWriter) {
	for jobs := json.NewDecoder(port); ; {
		var j job
		if jobs.Decode(&j) != nil {
			return
		}
		output, err := g.compile(ctx, j)
		r := result{Output: output}
		if err != nil {
			r.Error = err.Error()
		}
		if json.NewEncoder(port).Encode(r) != nil {
			return
		}
	}
}

func (g *guest) compile(ctx context.Context, j job) ([]byte, error) {
	j.Inputs[j.outputPath()] = nil
	for path, data := range j.Inputs {
		if !strings.HasPrefix(filepath.Clean(path), g.temporary()+"/") {
			return nil, fmt.Errorf("compile with %q: give -o an absolute path in the temporary folder", path)
		}
		if err := writeFile(path, data); err != nil {
			return nil, err
		}
	}
	arch := architectures[g.arch]
	libraries := filepath.Join(g.userland(), "usr/lib", arch.triplet())
	args := slices.Concat(arch.compileFlags, j.Args)
	if j.Compiler == "musl-gcc" {
		specs, err := g.muslSpecs()
		if err != nil {
			return nil, err
		}
		j.Compiler, args = "gcc", append(args, "-specs", specs)
	} else {
		args = append(args, "-Wl,-rpath-link,"+libraries)
	}
	cmd := exec.CommandContext(ctx, arch.triplet()+"-"+j.Compiler, args...)
	cmd.Dir = j.Folder
	if err := runTool(cmd); err != nil {
		return nil, err
	}
	return os.ReadFile(j.outputPath())
}

// muslSpecs makes gcc build against the guest's musl, as musl-gcc does against the host's.
func (g *guest) muslSpecs() (string, error) {
	triplet := architectures[g.arch].machine + "-linux-musl"
	specs, err := os.ReadFile(filepath.Join(g.userland(), "usr/lib", triplet, "musl-gcc.specs"))
	if err != nil {
		return "", err
	}
	path := filepath.Join(g.work, "musl.specs")
	return path, writeFile(path, []byte(strings.ReplaceAll(string(specs), "/usr/", g.userland()+"/usr/")))
}
