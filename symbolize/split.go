package symbolize

import (
	"errors"
	"fmt"
	"path"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/symbolize/internal/debuginfo"
)

var errNoSplitFile = errors.New("put the .dwp file of the same build, or its .dwo files, beside the program")

// splitFiles finds the split DWARF of a file, once an address needs it.
func (m *module) splitFiles(skeletons *objfile.File) debuginfo.SplitFiles {
	return debuginfo.SplitFiles{
		Package: func() (found *objfile.File) {
			m.eachFile(func(mapped string) []string {
				return []string{mapped + ".dwp", skeletons.Path + ".dwp", path.Join(objfile.DebugFolder, mapped+".dwp")}
			}, func(file *objfile.File) (done, keep bool) {
				m.opened, found = append(m.opened, file), file
				return true, true
			})
			return found
		},
		Unit: func(folder, name string, read func(*objfile.File) bool) {
			if path.IsAbs(name) {
				folder = ""
			}
			if !m.eachFile(func(mapped string) []string {
				return []string{path.Join(folder, name), path.Join(path.Dir(mapped), name), path.Join(path.Dir(mapped), path.Base(name))}
			}, func(file *objfile.File) (done, keep bool) { return read(file), false }) {
				m.report(missingSplitFile, fmt.Errorf("name inlined functions of %s: no %s of this build: %w", m.path, name, errNoSplitFile))
			}
		},
	}
}

// eachFile visits the ELF files at some paths, which depend on where a target has the module, until
// a visit is done. It reports whether one was.
func (m *module) eachFile(paths func(mapped string) []string, visit func(*objfile.File) (done, keep bool)) bool {
	for _, place := range m.places {
		for _, open := range objfile.DebugRoots(place.Open) {
			for _, name := range paths(place.Path) {
				handle, err := open(name)
				if err != nil {
					continue
				}
				file, err := objfile.New(handle, name)
				if err != nil {
					continue
				}
				done, keep := visit(file)
				if !keep {
					file.Close()
				}
				if done {
					return true
				}
			}
		}
	}
	return false
}
