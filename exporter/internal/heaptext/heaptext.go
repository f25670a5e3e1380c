// Package heaptext reads the text heap profiles of gperftools, jemalloc, Java's heapz agent and Go's debug=1.
//
// pprof/profile parses and unsamples them. This package adds jemalloc's layout, and the names.
package heaptext

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/pprof/profile"
)

const (
	gperftoolsHeader = "heap profile:"
	jemallocHeader   = "heap_v2/"
	javaHeader       = "--- heapz 1 ---"
	byteOrderMark    = "\ufeff"

	// javaPeriod is not in the file, but pprof unsamples by it.
	javaPeriod = 512 << 10
	// pprof searches the mappings once for each address.
	maxMappings = 4096
)

// Recognize reports whether a file that starts with head, of 20 bytes or more, is of one of these formats.
func Recognize(head []byte) bool {
	text := strings.TrimPrefix(string(head), byteOrderMark)
	return slices.ContainsFunc([]string{gperftoolsHeader, jemallocHeader, javaHeader}, func(header string) bool { return strings.HasPrefix(text, header) })
}

var mapHeader = regexp.MustCompile(`(?m)^(MAPPED_LIBRARIES:|--- Memory map: ---)`)

// Parse reads a file that Recognize accepts. written is when it was, and may be zero.
// A file that is cut short gives io.ErrUnexpectedEOF.
func Parse(data []byte, written time.Time) (p *profile.Profile, err error) {
	text := strings.ReplaceAll(strings.TrimPrefix(string(data), byteOrderMark), "\r\n", "\n")
	switch at := mapHeader.FindStringIndex(text); {
	case strings.HasPrefix(text, javaHeader):
		p, err = parseJava(text)
	case at != nil:
		p, err = parseNative(text[:at[0]], text[at[1]:], written)
	case goHeader.MatchString(text):
		p, err = parseGo(text)
	default:
		err = io.ErrUnexpectedEOF
	}
	if err == nil && !written.IsZero() {
		p.TimeNanos = written.UnixNano()
	}
	return p, err
}

func parseJava(text string) (*profile.Profile, error) {
	p, err := profile.ParseData([]byte(text))
	if err != nil {
		return nil, err
	}
	// The names come last.
	if len(p.Location) > 0 && len(p.Function) == 0 {
		return nil, io.ErrUnexpectedEOF
	}
	p.Period = javaPeriod
	return p, nil
}

// executable matches a line of a memory map that is for code: as in /proc/PID/maps, or with no permissions.
var executable = regexp.MustCompile(`^\s*\w+-\w+:?\s+(..x[-ps]\s|[/$])`)

func parseNative(samples, memoryMap string, written time.Time) (*profile.Profile, error) {
	if strings.HasPrefix(samples, jemallocHeader) {
		var err error
		if samples, err = fromJemalloc(samples); err != nil {
			return nil, err
		}
	}
	// This also leaves out lines of name=value, which pprof would expand without limit.
	var mappings []string
	for line := range strings.Lines(memoryMap) {
		if executable.MatchString(line) && !strings.Contains(strings.Fields(line)[1], "=") {
			mappings = append(mappings, line)
		}
	}
	if len(mappings) > maxMappings {
		return nil, fmt.Errorf("it has more than %d mappings of code", maxMappings)
	}
	p, err := profile.ParseData([]byte(samples))
	if err != nil {
		return nil, err
	}
	p.Mapping = nil
	for _, location := range p.Location {
		location.Mapping = nil
	}
	if err := p.ParseMemoryMap(strings.NewReader(strings.Join(mappings, ""))); err != nil {
		return nil, err
	}
	nameFromFiles(p, inodesOf(mappings), written)
	return p, dropAllocatorFrames(p)
}

// fromJemalloc rewrites jemalloc's samples in gperftools' layout. jemalloc gives a line "@ ADDRESSES",
// then "t*: COUNTS" for all threads, and then a line for each thread.
func fromJemalloc(text string) (string, error) {
	header, rest, _ := strings.Cut(text, "\n")
	var out bytes.Buffer
	prefix, suffix := gperftoolsHeader, "@ "+header
	for line := range strings.Lines(rest) {
		line = strings.TrimSpace(line)
		if counts, isTotal := strings.CutPrefix(line, "t*:"); isTotal && suffix != "" {
			fmt.Fprintln(&out, prefix+counts, suffix)
			prefix, suffix = "", ""
		} else if isTotal || strings.HasPrefix(line, "@") && suffix != "" {
			return "", errors.New("its stacks and counts do not alternate")
		} else if strings.HasPrefix(line, "@") {
			suffix = line
		}
	}
	return out.String(), nil
}

var allocatorLibrary = regexp.MustCompile(`/lib(jemalloc|tcmalloc)[^/]*$`)

// dropAllocatorFrames ends each stack at the allocator's caller, as allocprof's own do.
func dropAllocatorFrames(p *profile.Profile) error {
	inAllocator := map[*profile.Mapping]bool{}
	for _, m := range p.Mapping {
		inAllocator[m] = allocatorLibrary.MatchString(m.File)
	}
	for _, sample := range p.Sample {
		for len(sample.Location) > 1 && inAllocator[sample.Location[0].Mapping] {
			sample.Location = sample.Location[1:]
		}
	}
	// pprof's list of names lacks those of a jemalloc that is linked in.
	p.DropFrames += `|(_rjem_)?je_.*|_rjem_.*|[mr]allocx|malloc_default|imalloc.*|prof_backtrace.*`
	return p.RemoveUninteresting()
}
