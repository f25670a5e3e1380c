package exporter

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/symbolize"
)

// savedUsage is Anon, Shared, File, Swap, Data and Threads.
type savedUsage [6]uint64

func saveUsage(u aggregate.Usage) savedUsage {
	return savedUsage{u.Anon, u.Shared, u.File, u.Swap, u.Data, uint64(u.Threads)}
}

func (u savedUsage) restore() aggregate.Usage {
	return aggregate.Usage{Anon: u[0], Shared: u[1], File: u[2], Swap: u[3], Data: u[4], Threads: int(u[5])}
}

func (m *magnitude) addUsage(u savedUsage) {
	for _, count := range u {
		m.add(float64(count))
	}
}

type savedAccount struct {
	Start     savedUsage                `json:"start"`
	Now       savedUsage                `json:"now"`
	Duplicate float64                   `json:"duplicate,omitzero"`
	Returned  float64                   `json:"returned,omitzero"`
	Excess    float64                   `json:"excess,omitzero"`
	Blocks    *aggregate.BlockResidency `json:"blocks,omitempty"`
}

func saveAccount(a *aggregate.Account) *savedAccount {
	if a == nil {
		return nil
	}
	return &savedAccount{saveUsage(a.Start), saveUsage(a.Now), math.Round(a.Duplicate), math.Round(a.Returned), math.Round(a.Excess), a.Blocks}
}

func (a *savedAccount) restore() *aggregate.Account {
	if a == nil {
		return nil
	}
	return &aggregate.Account{Start: a.Start.restore(), Now: a.Now.restore(), Duplicate: a.Duplicate, Returned: a.Returned, Excess: a.Excess, Blocks: a.Blocks}
}

// packPages returns a snapshot's pages as a profile of their own, or nil if it has none. That goes
// into a snapshot file's header, since readers of those files take every sample for a block.
func packPages(snapshot *aggregate.Snapshot, options ProfileOptions) ([]byte, error) {
	if !slices.ContainsFunc(snapshot.Processes, func(p aggregate.ProcessSnapshot) bool { return p.Account != nil }) {
		return nil, nil
	}
	var packed bytes.Buffer
	options.Types, options.Details, options.Health = ResidentTypes, true, nil
	err := WriteProfile(&packed, snapshot, options)
	return packed.Bytes(), err
}

// pagesKey sets the files of a snapshot's pages apart from those of its blocks.
const pagesKey = "pages/"

func (s *Saved) unpackPages(packed []byte, allowed *allowance) error {
	pages, err := readWithin(bytes.NewReader(packed), allowed, pagesKey)
	if err == nil && pages.Kind != KindProfile {
		err = errors.New("they are no profile: take it again")
	}
	if err != nil {
		return fmt.Errorf("its pages cannot be read: %w", err)
	}
	s.Names = joinedNames{s.Names, pages.Names}
	s.Snapshot.Processes = model.Merge(append(pages.Snapshot.Processes, s.Snapshot.Processes...), true)
	return nil
}

type joinedNames [2]Resolver

func (j joinedNames) Resolve(key string, offset uint64) []symbolize.Line {
	if lines := j[0].Resolve(key, offset); lines != nil {
		return lines
	}
	return j[1].Resolve(key, offset)
}
