package web

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/symbolize"
)

// dictionary has the stacks that answers refer to by number. It is held in columns, and stacks refer to
// a table of frames, so that 100,000 of them are quick to send and to parse.
type dictionary struct {
	Frames []frame  `json:"frames"`
	ID     []string `json:"id"`
	// Key names a stack in the URL, from one refresh to the next.
	Key []string `json:"key"`
	// Packed has, as varints, each stack's depth and then its frames, leaf first.
	Packed []byte   `json:"packed"`
	Owner  []int    `json:"owner"`
	Who    []string `json:"who"`
	Thread []string `json:"thread"`
	// Kind is empty for a stack of blocks.
	Kind      []string         `json:"kind"`
	Ages      [][]int64        `json:"ages"`
	Lifetimes [][]int64        `json:"lifetimes"`
	Origins   map[int][]string `json:"origins"`

	framesByAddress map[*model.Frame]uint64
	framesByValue   map[model.Frame]uint64
	stacks          map[stackKey]int
}

type frame struct {
	*model.Frame
	// Full has the template arguments that a long name is shown without, for the search.
	Full string `json:"full,omitempty"`
}

type stackKey struct {
	id          uint64
	frames      **model.Frame
	who, thread string
	lifetimes   *aggregate.Lifetimes
}

func newDictionary() *dictionary {
	return &dictionary{
		Origins: map[int][]string{}, framesByAddress: map[*model.Frame]uint64{}, framesByValue: map[model.Frame]uint64{}, stacks: map[stackKey]int{},
	}
}

// add returns the number of a row's stack. thread is empty unless rows are split by it.
func (d *dictionary) add(row *model.Row, who, thread string) int {
	key := stackKey{row.ID, &row.Frames[0], who, thread, row.Lifetimes}
	index, known := d.stacks[key]
	if known {
		return index
	}
	index = len(d.ID)
	d.stacks[key] = index
	d.Packed = binary.AppendUvarint(d.Packed, uint64(len(row.Frames)))
	for _, f := range row.Frames {
		d.Packed = binary.AppendUvarint(d.Packed, d.frame(f))
	}
	var ages, lifetimes []int64
	if row.Lifetimes != nil {
		ages, lifetimes = buckets(row.Lifetimes.Ages), buckets(row.Lifetimes.Freed)
	}
	if len(row.Origin) > 0 {
		d.Origins[index] = row.Origin[row.OriginOwner:]
	}
	d.ID, d.Key, d.Owner = append(d.ID, row.Hex()), append(d.Key, urlKey(row, thread)), append(d.Owner, row.Owner())
	d.Who, d.Thread, d.Kind = append(d.Who, who), append(d.Thread, thread), append(d.Kind, report.Kind(row))
	d.Ages, d.Lifetimes = append(d.Ages, ages), append(d.Lifetimes, lifetimes)
	return index
}

// urlKey has more than the ID, which some files give to several stacks.
func urlKey(row *model.Row, thread string) string {
	key := row.ID ^ xxhash.Sum64String(thread)
	for _, f := range row.Frames {
		key = key*31 + uint64(f.Line)
	}
	for _, f := range row.Site.Stack.Frames {
		key = key*31 + f.Offset
	}
	return fmt.Sprintf("%x", key)
}

func (d *dictionary) frame(f *model.Frame) uint64 {
	index, known := d.framesByAddress[f]
	if known {
		return index
	}
	if index, known = d.framesByValue[*f]; !known {
		index = uint64(len(d.Frames))
		d.framesByValue[*f], d.Frames = index, append(d.Frames, frame{f, human.Text(symbolize.FullName(f.Function, f.SystemName))})
	}
	d.framesByAddress[f] = index
	return index
}

// buckets leaves out the empty buckets at the end.
func buckets(histogram aggregate.Histogram) []int64 {
	var used []int64
	for i, bytes := range slices.Backward(histogram[:]) {
		if bytes > 0 {
			if used == nil {
				used = make([]int64, i+1)
			}
			used[i] = whole(bytes)
		}
	}
	return used
}

func whole(n float64) int64 { return int64(math.Round(n)) }
