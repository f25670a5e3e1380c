package preflight

import (
	"errors"
	"io/fs"
	"os"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// CheckFiles prints whether debug files and perf maps can be opened. It opens files in allocprof's own
// root as it would in a target's, so it finds a sandbox that denies one of the system calls.
func (c *Checklist) CheckFiles() {
	if err := openOwnFiles(); err != nil {
		c.line("FAIL", "files", "debug files and perf maps cannot be opened, so frames would lose their names: "+err.Error()+
			": relax the seccomp filter or the sandbox that allocprof runs in")
		return
	}
	c.line("ok", "files", "debug files and perf maps can be opened in a process's root")
}

func openOwnFiles() error {
	return withRoot(os.Getpid(), func(self *proc.Process, root *proc.Root) error {
		// This file always exists, and its path has a symbolic link, as most debug files' do.
		file, err := root.Open("/proc/self/status")
		if err != nil {
			return err
		}
		file.Close()
		file, err = root.Open(objfile.BuildIDPaths("0000")[0])
		if err == nil {
			file.Close()
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		_, err = self.PerfMap(root)
		return err
	})
}

// CheckPerfMap prints why the perf map of a process would not be used, if it has one.
func (c *Checklist) CheckPerfMap(pid int) {
	err := withRoot(pid, func(process *proc.Process, root *proc.Root) error {
		perfMap, err := process.PerfMap(root)
		if err != nil {
			return err
		}
		file, err := perfMap.Open()
		if err != nil {
			return err
		}
		return file.Close()
	})
	if errors.Is(err, proc.ErrUntrusted) {
		c.line("note", "process", err.Error())
	}
}

func withRoot(pid int, use func(*proc.Process, *proc.Root) error) error {
	process, err := proc.Open(pid)
	if err != nil {
		return err
	}
	defer process.Close()
	root, err := process.Root()
	if err != nil {
		return err
	}
	defer root.Close()
	return use(process, root)
}
