package symbolize

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// maxChecksumBytes bounds what one module reads to check debug links.
const maxChecksumBytes = 2 << 30

var errNoDebugFile = errors.New("install the debug files of the same build, or set DEBUGINFOD_URLS")

// findDebugFiles looks for what is still missing, in the root of an offered file and on the host.
func (m *module) findDebugFiles(offer File) {
	roots := objfile.DebugRoots(offer.Open)
	for _, mapped := range m.copies {
		if len(m.dwarfs) > 0 || len(m.opened) >= maxCopies {
			break
		}
		m.adoptDebugFile(m.find(roots, mapped.DebugPaths(offer.Path), func(f *objfile.File) bool {
			return f.Describes(mapped, &m.checksumBudget)
		}))
	}
	m.findSupplements(roots)
}

func (m *module) adoptDebugFile(file *objfile.File) {
	if file != nil {
		m.opened = append(m.opened, file)
		m.adopt(file)
		if len(m.dwarfs) > 0 {
			m.recovered(errNoDebugFile)
		}
	}
}

// findSupplements looks for the files into which dwz moved what several debug files share.
func (m *module) findSupplements(roots []objfile.Opener) {
	for _, dwarf := range m.dwarfs {
		name, buildID, missing := dwarf.MissingSupplement()
		if !missing {
			continue
		}
		if !path.IsAbs(name) {
			name = path.Dir(dwarf.Path()) + "/" + name
		}
		paths := append(objfile.BuildIDPaths(buildID), name)
		// Fedora's path is relative to where the debug file really is, not to its link under .build-id.
		if _, shared, ok := strings.Cut(name, "/.dwz/"); ok {
			paths = append(paths, path.Join(objfile.DebugFolder, ".dwz", shared))
		}
		if file := m.find(roots, paths, func(f *objfile.File) bool { return f.BuildID == buildID }); file != nil {
			m.adoptSupplement(file)
		} else {
			m.report(missingSupplement, fmt.Errorf("name inlined functions of %s: no dwz file %s: %w", m.path, name, errNoDebugFile))
		}
	}
}

func (m *module) adoptSupplement(file *objfile.File) {
	m.opened = append(m.opened, file)
	for _, dwarf := range m.dwarfs {
		if _, buildID, missing := dwarf.MissingSupplement(); missing && buildID == file.BuildID {
			dwarf.SetSupplement(file)
		}
	}
	m.recovered(errNoDebugFile)
	m.changed()
}

// find returns the first file that belongs to this module and is not in use already.
func (m *module) find(roots []objfile.Opener, paths []string, belongs func(*objfile.File) bool) *objfile.File {
	for _, open := range roots {
		for _, name := range paths {
			handle, err := open(name)
			if hidesFile(err) {
				m.report(unusedDebugFile, fmt.Errorf("%w: %w", err, errNoDebugFile))
			}
			if err != nil {
				continue
			}
			file, err := objfile.New(handle, name)
			if err != nil {
				m.report(unusedDebugFile, fmt.Errorf("%w: %w", err, errNoDebugFile))
				continue
			}
			same := func(f *objfile.File) bool { return f.ID == file.ID && f.Size == file.Size }
			switch {
			case slices.ContainsFunc(m.copies, same) || slices.ContainsFunc(m.opened, same):
			case file.Damage != nil:
				m.report(unusedDebugFile, fmt.Errorf("%w: %w", file.Damage, errNoDebugFile))
			case belongs(file):
				return file
			default:
				m.report(unusedDebugFile, fmt.Errorf("use debug file %s: it is not for this build of %s: %w", name, m.path, errNoDebugFile))
			}
			file.Close()
		}
	}
	return nil
}
