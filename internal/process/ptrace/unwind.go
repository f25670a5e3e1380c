package ptrace

import (
	"debug/elf"
	"errors"
	"path"
	"regexp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// resumeCode has no unwind information. If a thread is cancelled there, its destructors do not run,
// and a backtrace from a signal handler ends there. So resumeCode is avoided where that can happen.

var errMayUnwind = errors.New("the process may unwind the stack of a blocked thread")

// unwindingFunctions unwind the stack of a thread that a signal has interrupted.
var unwindingFunctions = []string{"pthread_cancel", "backtrace"}

var libcNamePattern = regexp.MustCompile(`^(libc\.so|libc-[0-9.]+\.so|ld-musl-)`)

// canRepeatInPlace reports whether the register that holds the timeout of call is dead after it.
// That is so for epoll in libc, which makes these calls only in wrappers that then return.
func (s *stopper) canRepeatInPlace(call systemCall) bool {
	if call.Number != sysEpollWait && call.Number != unix.SYS_EPOLL_PWAIT {
		return false
	}
	mappings, _ := s.getMappings() // without them, the call site is not known to be in libc
	return slices.ContainsFunc(mappings, func(m proc.Mapping) bool {
		return m.Start <= call.PC && call.PC < m.End && libcNamePattern.MatchString(path.Base(m.Path))
	})
}

// mayUnwindThreads reports whether a file that p has loaded may call one of unwindingFunctions. It
// reads those files, so it must precede the stop.
func mayUnwindThreads(p *proc.Process) bool {
	if (&Thread{TID: p.PID}).stat()[0] == "T" { // no call of a suspended process is redirected
		return true
	}
	mappings, err := p.Maps()
	return err != nil || slices.ContainsFunc(mappings, func(m proc.Mapping) bool {
		return m.Exec && !m.Shared && m.Inode != 0 && mayCallUnwinder(p, m)
	})
}

// mayCallUnwinder is mayUnwindThreads for the file of mapping. It is true if that cannot be opened.
func mayCallUnwinder(p *proc.Process, mapping proc.Mapping) bool {
	opened, err := p.OpenMapped(mapping)
	if err != nil {
		return true
	}
	file, err := objfile.New(opened, mapping.Path)
	if err != nil {
		return false // only an ELF file has imports
	}
	defer file.Close()
	for symbol := range file.Symbols(elf.SHT_DYNSYM) {
		if !symbol.Defined && slices.Contains(unwindingFunctions, string(symbol.Name)) {
			return true
		}
	}
	return hasStaticGlibc(file)
}

// hasStaticGlibc reports whether file is a program that contains glibc, and so imports nothing.
func hasStaticGlibc(file *objfile.File) bool {
	hasInterpreter := slices.ContainsFunc(file.ELF.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_INTERP })
	return file.IsProgram() && !hasInterpreter && file.ELF.Section(".note.ABI-tag") != nil
}
