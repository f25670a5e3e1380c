package inline

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
)

const (
	settingsVariable = "ALLOCPROF_INLINE"
	preloadVariable  = "LD_PRELOAD"
	maxInterpreters  = 5 // the kernel's own limit on scripts that run scripts
)

// storeFolder keeps the library for good, since a descendant may start long after allocprof has gone.
var storeFolder = "/var/lib/allocprof"

// Preload returns env changed so that the program at this path, and its descendants, load the
// library and sample from their first allocation. The error says why preloading cannot work.
func Preload(program string, env []string, s Settings) ([]string, error) {
	if err := errors.Join(s.check(), checkProgram(program), checkOwnRoom()); err != nil {
		return nil, err
	}
	path, err := store()
	if err != nil {
		return nil, err
	}
	settings, err := s.environment()
	if err != nil {
		return nil, err
	}
	var others, result []string
	for _, variable := range env {
		switch name, value, _ := strings.Cut(variable, "="); name {
		case preloadVariable:
			others = strings.FieldsFunc(value, func(c rune) bool { return c == ':' || c == ' ' })
		case settingsVariable:
		default:
			result = append(result, variable)
		}
	}
	others = slices.DeleteFunc(others, func(other string) bool { return strings.HasPrefix(filepath.Base(other), libraryName) })
	return append(result, preloadVariable+"="+strings.Join(append([]string{path}, others...), ":"), settingsVariable+"="+settings), nil
}

// store puts the library on disk, and returns the path. A user who may not write to storeFolder has
// it in their cache, or in a container with no home, in a temporary folder.
func store() (path string, err error) {
	folders := []string{storeFolder}
	if cache, err := os.UserCacheDir(); err == nil && os.Geteuid() != 0 {
		folders = append(folders, filepath.Join(cache, "allocprof"))
	}
	var failures []string
	for _, folder := range append(folders, filepath.Join(os.TempDir(), fmt.Sprint("allocprof-", os.Geteuid()))) {
		if path, err = storeIn(folder); err == nil {
			return path, nil
		}
		failures = append(failures, fmt.Sprintf("in %s: %v", folder, err))
	}
	return "", fmt.Errorf("cannot store the library %s", strings.Join(failures, "; nor "))
}

// storeIn names the file by its contents.
func storeIn(folder string) (string, error) {
	if strings.ContainsAny(folder, ": ") {
		return "", errors.New("LD_PRELOAD cannot name a path with a space or a colon")
	}
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return "", err
	}
	var stat unix.Stat_t
	if err := unix.Lstat(folder, &stat); err != nil || stat.Uid != 0 && int(stat.Uid) != os.Geteuid() {
		return "", errors.New("it belongs to another user, who could change the library")
	}
	var filesystem unix.Statfs_t
	if err := unix.Statfs(folder, &filesystem); err == nil && filesystem.Flags&unix.ST_NOEXEC != 0 {
		return "", errors.New("it is mounted noexec")
	}
	digest := sha256.Sum256(embedded)
	path := filepath.Join(folder, fmt.Sprintf("%s-%x.so", libraryName, digest[:8]))
	if stored, _ := os.ReadFile(path); bytes.Equal(stored, embedded) {
		return path, nil
	}
	// The command may run as another user, whatever our umask.
	return path, cmp.Or(os.Chmod(folder, 0o755), renameio.WriteFile(path, embedded, 0o644, renameio.IgnoreUmask()))
}

// checkProgram follows scripts to their interpreter, and says why that would not take the library.
func checkProgram(path string) error {
	for range maxInterpreters {
		file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		head, err := io.ReadAll(io.NewSectionReader(file, 0, 256))
		if err != nil {
			file.Close()
			return err
		}
		line, _, _ := strings.Cut(string(head), "\n")
		command, isScript := strings.CutPrefix(line, "#!")
		if words := strings.Fields(command); isScript && len(words) > 0 {
			file.Close()
			path = words[0]
			continue
		}
		program, err := objfile.New(file, path)
		if errors.Is(err, objfile.ErrClass) {
			return fmt.Errorf("%s is a 32-bit program", path)
		} else if err != nil {
			return err
		}
		defer program.Close()
		if err = Reaches(program); err != nil && suitsInjection(program, allocator.Find(program, nil)) {
			return errLinkedIn{err}
		}
		return err
	}
	return fmt.Errorf("%s: too many levels of #! interpreters", path)
}

// Reaches says why preloading would not see the allocations of a program, or returns nil.
func Reaches(program *objfile.File) error {
	reason := ""
	switch {
	case program.ELF.Machine != ownFile().ELF.Machine:
		reason = "is built for another architecture"
	case !slices.ContainsFunc(program.ELF.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }):
		reason = "is statically linked"
	case gainsPrivileges(program.OS()):
		reason = "is setuid, setgid or has file capabilities, so it ignores LD_PRELOAD"
	case usesSanitizer(program):
		reason = "is built with a sanitizer, which has to be loaded first"
	default:
		linkedIn := allocator.Find(program, nil)
		if linkedIn == nil {
			return nil
		}
		reason = fmt.Sprintf("has its allocator (%s) linked in, where preloading does not reach", linkedIn.Name)
	}
	return fmt.Errorf("%s %s", program.Path, reason)
}

func gainsPrivileges(file *os.File) bool {
	if file == nil {
		return false
	}
	info, err := file.Stat()
	size, _ := unix.Fgetxattr(int(file.Fd()), "security.capability", nil) // fails where there is none
	return size > 0 || err != nil || info.Mode()&(os.ModeSetuid|os.ModeSetgid) != 0
}

func usesSanitizer(program *objfile.File) bool {
	for symbol := range program.Symbols(elf.SHT_DYNSYM) {
		if slices.Contains([]string{"__asan_init", "__tsan_init", "__lsan_init", "__msan_init", "__hwasan_init"}, string(symbol.Name)) {
			return true
		}
	}
	return false
}
