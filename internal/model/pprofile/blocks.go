package pprofile

import (
	"bufio"
	"bytes"
	"io"
	"iter"
	"math"

	"github.com/google/pprof/profile"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/allocprof/allocprof/aggregate"
)

// Field numbers of profile.proto.
const (
	profileSample, profileString     = 2, 6
	sampleValue, sampleLabel         = 2, 3
	labelKey, labelNumber, labelUnit = 1, 3, 4
)

// WriteBlocks is Write, with sample i spliced in once for each of blocks[i], with that block's
// objects, bytes and labels. It uses up p.
func WriteBlocks(w io.Writer, p *profile.Profile, blocks [][]*aggregate.Block) error {
	for _, sample := range p.Sample {
		sample.Value = nil
	}
	// This sample is not written. It puts the words of the blocks' labels into the string table.
	p.Sample = append(p.Sample, &profile.Sample{Label: map[string][]string{"id": {"size", "born", "bytes", "nanoseconds"}}})
	var encoded bytes.Buffer
	if err := p.WriteUncompressed(&encoded); err != nil {
		return err
	}
	index, strings := map[string]int64{}, int64(0)
	for f := range fields(encoded.Bytes()) {
		if f.number == profileString {
			index[string(f.contents)] = strings
			strings++
		}
	}
	var label, sample, field []byte
	addLabel := func(name string, number int64, unit string) {
		label = appendNumber(appendNumber(label[:0], labelKey, index[name]), labelNumber, number)
		if unit != "" {
			label = appendNumber(label, labelUnit, index[unit])
		}
		sample = AppendField(sample, sampleLabel, label)
	}
	return Compress(w, func(w io.Writer) error {
		// A bufio.Writer keeps its first error for Flush.
		out := bufio.NewWriter(w)
		for f := range fields(encoded.Bytes()) {
			if f.number != profileSample {
				out.Write(f.whole)
			} else if len(blocks) > 0 {
				var sum aggregate.Estimate
				for _, block := range blocks[0] {
					// A block may stand for 1.6 objects, so rounding each by itself would bias the sum.
					estimate, written := block.Estimate(), math.Round(sum.Objects)
					sum = sum.Plus(estimate)
					sample = appendNumber(append(sample[:0], f.contents...), sampleValue, int64(math.Round(sum.Objects)-written))
					sample = appendNumber(sample, sampleValue, int64(math.Round(estimate.Bytes)))
					addLabel("id", int64(block.ID), "")
					addLabel("size", int64(block.Size), "bytes")
					addLabel("born", block.Born.UnixNano(), "nanoseconds")
					field = AppendField(field[:0], profileSample, sample)
					out.Write(field)
				}
				blocks = blocks[1:]
			}
		}
		return out.Flush()
	})
}

func appendNumber(message []byte, number protowire.Number, value int64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(message, number, protowire.VarintType), uint64(value))
}

// AppendField appends a string or a message to a protobuf message.
func AppendField(message []byte, number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(message, number, protowire.BytesType), value)
}

type field struct {
	number protowire.Number
	// contents is whole without its tag and length.
	whole, contents []byte
}

// fields yields the fields of a well-formed message.
func fields(message []byte) iter.Seq[field] {
	return func(yield func(field) bool) {
		for rest := message; len(rest) > 0; {
			number, kind, length := protowire.ConsumeField(rest)
			f := field{number, rest[:length], rest[protowire.SizeTag(number):length]}
			if kind == protowire.BytesType {
				f.contents, _ = protowire.ConsumeBytes(f.contents)
			}
			if !yield(f) {
				return
			}
			rest = rest[length:]
		}
	}
}
