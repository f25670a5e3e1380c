package exporter

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter/internal/heaptext"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

// Kind says what the samples of a saved file are.
type Kind string

const (
	// KindProfile has a sample for each site. Heap profiles from other tools are of this kind.
	KindProfile = Kind(model.KindProfile)
	// KindSnapshot has a sample for each live sampled block.
	KindSnapshot = Kind(model.KindSnapshot)
	// KindDiff has the added, freed and kept bytes that `allocprof diff -o` writes.
	KindDiff = Kind(model.KindDiff)
)

// Saved is a file that was read back.
type Saved struct {
	Kind Kind
	// Snapshot holds the samples as sites, and for KindSnapshot as blocks too. For KindDiff,
	// Allocated is what was added, and Live what was added or kept.
	Snapshot *aggregate.Snapshot
	// Changes is set for KindDiff. It has an entry for each site of Snapshot, in their order.
	Changes []Change
	// Net goes with Changes. It has each site's change with its variance, or nothing in an older file.
	Net []aggregate.Estimate
	// Names names the frames of Snapshot, through Lines.
	Names Resolver
	// Health is nil if the file does not record it. It has no Tables or Targets.
	Health *aggregate.Health
	// Detailed is set if the file has ProfileOptions.Details. Otherwise there are no peaks,
	// lifetimes or history, and a profile's variances are guessed from its mean block sizes.
	Detailed bool
	// Running has the PIDs of the processes that had not exited. It is nil if the file does not record them.
	Running []int
	// Profile is the file as pprof sees it.
	Profile *profile.Profile
}

// Change is what became of a site's blocks between the two heaps of a diff.
type Change struct{ Added, Freed, Kept aggregate.Estimate }

// ReadFile reads a heap profile or a snapshot, gzipped or not, from allocprof or another tool:
// pprof's format, or the text of gperftools, jemalloc, Java or Go.
// It refuses one that would unfold to far more than its size, or whose totals could overflow.
func ReadFile(path string) (*Saved, error) {
	var saved *Saved
	file, err := os.Open(path)
	if err == nil {
		defer file.Close()
		saved, err = Read(file)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", human.Text(path), err)
	}
	return saved, nil
}

// Read is ReadFile for a stream.
func Read(r io.Reader) (*Saved, error) { return readWithin(r, &allowance{}, "") }

// readWithin begins the key of each file with keyPrefix, which is empty unless the profile is inside another.
func readWithin(r io.Reader, allowed *allowance, keyPrefix string) (*Saved, error) {
	p, err := parse(r, allowed)
	if err != nil {
		return nil, err
	}
	renameLegacyTypes(p)
	if err := allowed.chargeText(p); err != nil {
		return nil, err
	}
	head, err := readHeader(p, allowed)
	if err != nil {
		return nil, err
	}
	has := func(name string) bool { return typeIndex(p, name) >= 0 }
	saved := &Saved{Kind: KindProfile, Health: (*aggregate.Health)(head.Health), Running: head.Running, Profile: p}
	switch {
	case has(model.Added.Space) && has(model.Freed.Space):
		saved.Kind = KindDiff
	case !slices.ContainsFunc(model.HeapMeasures, func(m *model.Measure) bool { return has(m.Space) }):
		var types []string
		for _, t := range p.SampleType {
			types = append(types, t.Type)
		}
		return nil, fmt.Errorf("it is a profile of %s, not of the heap: give one with inuse_space or alloc_space",
			labelset.Value(strings.Join(types, " and ")))
	case head.Kind == KindSnapshot:
		saved.Kind = KindSnapshot
	}
	if err := allowed.chargeStacks(p, saved.Kind); err != nil {
		return nil, err
	}
	if err := checkTotals(p, head); err != nil {
		return nil, err
	}
	if err := saved.restore(head, keyPrefix); err != nil {
		return nil, err
	}
	if head.Pages != nil && saved.Kind == KindSnapshot && keyPrefix == "" {
		if err := saved.unpackPages(head.Pages, allowed); err != nil {
			return nil, err
		}
	}
	restoreOverBudget(saved.Snapshot, head.OverBudget)
	// Older files do not say so, but only then does a process that has exited hold anything.
	saved.Snapshot.LiveAtExit = head.LiveAtExit || slices.ContainsFunc(saved.Snapshot.Processes, func(p aggregate.ProcessSnapshot) bool {
		return p.Exited && slices.ContainsFunc(p.Sites, func(s aggregate.Site) bool { return s.Live.Bytes > 0 })
	})
	restoreCoverage(saved.Snapshot, head.Coverage)
	return saved, nil
}

func typeIndex(p *profile.Profile, name string) int {
	return slices.IndexFunc(p.SampleType, func(t *profile.ValueType) bool { return t.Type == name && name != "" })
}

var (
	errTruncated = errors.New("the file is truncated: copy or take it again")
	errForeign   = errors.New("it is not a pprof file: give one that -o, -snapshots, /snapshot or /debug/pprof/heap wrote, or a heap profile of gperftools, jemalloc, Java or Go")
)

func parse(r io.Reader, allowed *allowance) (*profile.Profile, error) {
	in := bufio.NewReader(r)
	head, err := in.Peek(maxHeadBytes)
	if err != nil && err != io.EOF {
		return nil, err
	}
	zipped := bytes.HasPrefix(head, []byte{0x1f, 0x8b})
	if _, _, _, err := fieldHead(head); err == errForeign && !zipped && !heaptext.Recognize(head) {
		return nil, err
	}
	file, err := io.ReadAll(io.LimitReader(in, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	allowed.fileBytes = max(allowed.fileBytes, len(file))
	if text := textIn(file); text != nil {
		return parseText(text, r, allowed)
	}
	data, err := unpack(file, zipped, allowed)
	_, pastLimit := errors.AsType[limitError](err)
	switch {
	case pastLimit:
		return nil, err
	case errors.Is(err, io.ErrUnexpectedEOF) && (zipped || startsLikeProfile(file)):
		return nil, errTruncated
	case err == errForeign || err != nil && !zipped:
		return nil, errForeign
	case err != nil:
		return nil, fmt.Errorf("the file is corrupt (%w): copy or take it again", err)
	case len(data) == 0:
		return nil, errors.New("the file is empty: take it again")
	}
	p, err := profile.ParseUncompressed(data)
	if err == nil {
		err = p.CheckValid()
	}
	switch {
	case err != nil && !zipped && startsLikeProfile(data):
		return nil, errTruncated
	case err != nil || len(p.SampleType) == 0:
		return nil, errForeign
	case p.DefaultSampleType == "" && len(p.Sample) > 0 && p.Sample[0].Label["stack_id"] != nil:
		// Protobuf has no end mark, but this field comes last and allocprof always writes it.
		return nil, errTruncated
	}
	return p, nil
}

// startsLikeProfile reports whether data starts with a sample type: field 1, of 4 bytes, whose
// first field is a number.
func startsLikeProfile(data []byte) bool { return bytes.HasPrefix(data, []byte{0x0a, 0x04, 0x08}) }

// unpack returns the message in a file, which it first scans without keeping.
func unpack(file []byte, zipped bool, allowed *allowance) ([]byte, error) {
	if !zipped {
		_, err := allowed.scan(bytes.NewReader(file))
		return file, err
	}
	r, err := gzip.NewReader(bytes.NewReader(file))
	if err != nil {
		return nil, err
	}
	length, err := allowed.scan(r)
	if err != nil {
		return nil, err
	}
	if err := r.Reset(bytes.NewReader(file)); err != nil {
		return nil, err
	}
	data := make([]byte, length)
	_, err = io.ReadFull(r, data)
	return data, err
}
