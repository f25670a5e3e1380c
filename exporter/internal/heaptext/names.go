package heaptext

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/symbolize"
)

var goHeader = regexp.MustCompile(`^.*@ heap/\d`)

// goFrame matches the comments under a sample of Go's, as in "#\t0x4a3b2c\tmain.f+0x2c\t/src/main.go:12".
var goFrame = regexp.MustCompile(`^#\t0x([0-9a-f]+)\t+(.+)\+0x[0-9a-f]+\t+(.+):(\d+)$`)

// parseGo takes the stacks from the comments, which pprof skips.
func parseGo(text string) (*profile.Profile, error) {
	p, err := profile.ParseData([]byte(text))
	if err != nil {
		return nil, err
	}
	names, locations := newNamer(p), map[string]*profile.Location{}
	stacks := make([][]*profile.Location, 0, len(p.Sample))
	_, body, _ := strings.Cut(text, "\n")
	for line := range strings.Lines(body) {
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			stacks = append(stacks, nil)
		}
		frame := goFrame.FindStringSubmatch(line)
		if frame == nil || len(stacks) == 0 {
			continue
		}
		if locations[line] == nil {
			// A number that is out of range becomes the largest.
			address, _ := strconv.ParseUint(frame[1], 16, 64)
			number, _ := strconv.Atoi(frame[4])
			locations[line] = &profile.Location{ID: uint64(len(p.Location) + 1), Address: address}
			names.add(locations[line], symbolize.Line{Function: frame[2], File: frame[3], Line: number})
			p.Location = append(p.Location, locations[line])
		}
		stacks[len(stacks)-1] = append(stacks[len(stacks)-1], locations[line])
	}
	// Every Go that writes names ends with this.
	if len(locations) > 0 && !strings.Contains(body, "\n# runtime.MemStats") {
		return nil, io.ErrUnexpectedEOF
	}
	for i, stack := range stacks[:min(len(stacks), len(p.Sample))] {
		if stack != nil {
			p.Sample[i].Location = stack
		}
	}
	return p, nil
}

// inodesOf finds each file's inode in lines of /proc/PID/maps.
func inodesOf(mappings []string) map[string]string {
	inodes := map[string]string{}
	for _, line := range mappings {
		if fields := strings.Fields(line); len(fields) == 6 {
			inodes[fields[5]] = fields[4]
		}
	}
	return inodes
}

// nameFromFiles names addresses from the files that the process had mapped, where those are still here.
func nameFromFiles(p *profile.Profile, inodes map[string]string, written time.Time) {
	symbols, names := symbolize.New(symbolize.Options{}), newNamer(p)
	usable := map[string]bool{}
	var missing []string
	var files []*os.File
	for _, location := range p.Location {
		m := location.Mapping
		if m == nil || m.File == "" {
			continue
		}
		if _, tried := usable[m.File]; !tried {
			file, size := openUnchanged(m.File, inodes[m.File], written)
			if usable[m.File] = file != nil; file != nil {
				symbols.Add(symbolize.File{Key: m.File, Path: m.File, Contents: file, Size: size})
				files = append(files, file)
			} else {
				missing = append(missing, m.File)
			}
		}
		for _, line := range symbols.Resolve(m.File, location.Address-m.Start+m.Offset) {
			names.add(location, line)
		}
	}
	symbols.Close()
	for _, file := range files {
		file.Close()
	}
	if len(missing) > 0 {
		slices.Sort(missing)
		p.Comments = append(p.Comments, fmt.Sprintf("Files that are not here as they were profiled have no names (%s): "+
			"with the right build, `go tool pprof -proto PROGRAM FILE` writes a named profile", strings.Join(missing[:min(len(missing), 3)], ", ")))
	}
}

// openUnchanged returns nil unless path is the very file that was profiled. These formats have no
// build IDs, and another build would give wrong names.
func openUnchanged(path, inode string, written time.Time) (file *os.File, size int64) {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return nil, 0
	}
	if stat := info.Sys().(*syscall.Stat_t); strconv.FormatUint(stat.Ino, 10) != inode || time.Unix(stat.Ctim.Unix()).After(written) {
		return nil, 0
	}
	if file, err = os.Open(path); err != nil {
		return nil, 0
	}
	return file, info.Size()
}

// namer gives a profile's locations their lines, with one Function for each name.
type namer struct {
	profile   *profile.Profile
	functions map[profile.Function]*profile.Function
}

func newNamer(p *profile.Profile) namer { return namer{p, map[profile.Function]*profile.Function{}} }

func (n namer) add(location *profile.Location, line symbolize.Line) {
	key := profile.Function{Name: line.Function, SystemName: line.SystemName, Filename: line.File}
	if n.functions[key] == nil {
		function := key
		function.ID = uint64(len(n.profile.Function) + 1)
		n.functions[key], n.profile.Function = &function, append(n.profile.Function, &function)
	}
	location.Line = append(location.Line, profile.Line{Function: n.functions[key], Line: int64(line.Line)})
}
