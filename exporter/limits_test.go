package exporter

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model/pprofile"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

func zip(data []byte) []byte {
	var file bytes.Buffer
	w := gzip.NewWriter(&file)
	w.Write(data)
	w.Close()
	return file.Bytes()
}

func TestFilesThatUnfoldAreRefused(t *testing.T) {
	// tiny edits a profile of one sample, at one function.
	tiny := func(edit func(*profile.Profile, *profile.Sample, *profile.Location)) []byte {
		function := &profile.Function{ID: 1, Name: "f"}
		location := &profile.Location{ID: 1, Line: []profile.Line{{Function: function}}}
		sample := &profile.Sample{Location: []*profile.Location{location}, Value: []int64{100}}
		p := &profile.Profile{
			SampleType: []*profile.ValueType{{Type: "inuse_space", Unit: "bytes"}},
			Sample:     []*profile.Sample{sample}, Location: sample.Location, Function: []*profile.Function{function},
		}
		edit(p, sample, location)
		return unzipped(t, p)
	}
	withHeader := func(text string) []byte {
		return tiny(func(p *profile.Profile, _ *profile.Sample, _ *profile.Location) {
			p.Comments = []string{headerPrefix + text}
		})
	}
	plain := withHeader("{}")
	read(t, zip(plain))
	for name, c := range map[string]struct {
		file []byte
		want string
	}{
		"samples": {append(bytes.Clone(plain), bytes.Repeat(pprofile.AppendField(nil, sampleField, []byte{8, 1, 16, 1}), 200_000)...), "unfolds to"},
		"depth":   {append(bytes.Clone(plain), pprofile.AppendField(nil, sampleField, pprofile.AppendField(nil, 1, bytes.Repeat([]byte{1}, 6<<20)))...), "unfolds to"},
		"inlined": {tiny(func(_ *profile.Profile, s *profile.Sample, l *profile.Location) {
			s.Location, l.Line = slices.Repeat(s.Location, 300), slices.Repeat(l.Line, 300)
		}), "65,536 frames"},
		"long name": {tiny(func(_ *profile.Profile, s *profile.Sample, l *profile.Location) {
			s.Location, l.Line[0].Function.Name = slices.Repeat(s.Location, 50_000), strings.Repeat("f", 50_000)
		}), "64 MiB of names"},
		"names of many stacks": {tiny(func(p *profile.Profile, s *profile.Sample, l *profile.Location) {
			p.Sample, l.Line[0].Function.Name = slices.Repeat(p.Sample, 20_000), strings.Repeat("f", 50_000)
		}), "unfolds to"},
		"sites":   {withHeader(`{"details":{"processes":[{"sites":[` + strings.Repeat("{},", 200_000) + `{}]}]}}`), "unfolds to"},
		"moments": {withHeader(`{"details":{"history":[` + strings.Repeat("{},", maxMoments) + `{}]}}`), "4,096 moments"},
		"zeros":   {make([]byte, 1<<20), "not a pprof file"},
		"values":  {tiny(func(_ *profile.Profile, s *profile.Sample, _ *profile.Location) { s.Value[0] = math.MinInt64 }), "2^60"},
		"sum": {tiny(func(p *profile.Profile, s *profile.Sample, _ *profile.Location) {
			p.Sample, s.Value[0] = slices.Repeat(p.Sample, 16), 1<<59
		}), "2^60"},
		"variance": {withHeader(`{"details":{"processes":[{"sites":[{"inuse_variance":1e300}]}]}}`), "2^60"},
		"drops":    {withHeader(`{"health":{"drops":{"a":18446744073709551615}}}`), "2^60"},
	} {
		if _, err := Read(bytes.NewReader(zip(c.file))); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want an error with %q", name, err, c.want)
		}
	}
}

// Of our own files, equal blocks born at once under one stack pack the tightest. They must fit in
// the part of the allowance that grows with the file, or enough of them would be refused.
func TestTheTightestRealFileIsWithinTheLimit(t *testing.T) {
	for _, depth := range []int{1, 64, 511} {
		h := testheap.New(aggregate.Options{})
		labels := map[string]string{}
		for i := range 8 {
			labels[fmt.Sprint("label", i)] = strings.Repeat("v", 64)
		}
		p, frames := h.Start(aggregate.ProcessInfo{PID: 1, Labels: labels}), h.Frames(slices.Repeat([]string{"recurse"}, depth)...)
		for i := range uint64(5000) {
			p.Alloc(aggregate.Allocation{Key: aggregate.BlockKey{Address: i}, Size: 8, Frames: frames})
		}
		var allowed allowance
		parsed, err := parse(bytes.NewReader(save(t, h, WriteBlocks)), &allowed)
		if err == nil {
			err = allowed.chargeStacks(parsed, KindSnapshot)
		}
		ratio := allowed.spent / float64(allowed.fileBytes)
		t.Logf("depth %d: %.0f times its size", depth, ratio)
		if err != nil || ratio > memoryPerFileByte {
			t.Errorf("depth %d: got %v, and %.0f times its size", depth, err, ratio)
		}
	}
}
