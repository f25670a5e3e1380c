package exporter

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

// headerPrefix starts with #, so that pprof's reports leave the comment out.
const headerPrefix = "#allocprof "

// header is the JSON comment of a file. It and the types in it are the file format, which is why
// they repeat the model's types.
type header struct {
	Kind     Kind            `json:"kind"`
	Run      string          `json:"run"`
	Start    time.Time       `json:"start"`
	Health   *savedHealth    `json:"health,omitempty"`
	Coverage []savedCoverage `json:"coverage,omitempty"`
	// Running has the PIDs of the processes that ran, with samples or not, so that a diff can tell an exit from a free.
	Running    []int    `json:"running,omitzero"`
	LiveAtExit bool     `json:"live_at_exit,omitempty"`
	Details    *details `json:"details,omitempty"`
	// UnseenVariance is aggregate.ProcessSnapshot's, by PID, for a snapshot file.
	UnseenVariance map[int]float64 `json:"unseen_variance,omitempty"`
	// OverBudget is set in a snapshot file.
	OverBudget []savedOverBudget `json:"over_budget,omitempty"`
	Pages      []byte            `json:"pages,omitempty"`
}

// savedHealth has the fields of aggregate.Health, so that each converts to the other.
type savedHealth struct {
	Mechanism       string                        `json:"mechanism"`
	Hook            string                        `json:"hook,omitempty"`
	Calls           uint64                        `json:"calls"`
	Samples         uint64                        `json:"samples"`
	Thinned         uint64                        `json:"thinned"`
	Truncated       uint64                        `json:"truncated"`
	PageSamples     uint64                        `json:"page_samples,omitempty"`
	PagesThinned    uint64                        `json:"pages_thinned,omitempty"`
	PagesTruncated  uint64                        `json:"pages_truncated,omitempty"`
	PagesUnchecked  uint64                        `json:"pages_unchecked,omitempty"`
	NoPages         string                        `json:"no_pages,omitempty"`
	Bytes           float64                       `json:"bytes"`
	Drops           map[string]uint64             `json:"drops"`
	Tables          map[string]aggregate.TableUse `json:"-"`
	FoldedProcesses uint64                        `json:"folded_processes"`
	ExpiredSites    uint64                        `json:"expired_sites"`
	Gaps            uint64                        `json:"gaps"`
	GapTime         time.Duration                 `json:"gap_ns"`
	Cost            time.Duration                 `json:"cost_ns"`
	MeteredCost     time.Duration                 `json:"metered_cost_ns,omitzero"`
	MeteredCPU      time.Duration                 `json:"metered_cpu_ns,omitzero"`
	Exits           map[aggregate.ExitKind]uint64 `json:"-"`
	PeakRSS         uint64                        `json:"peak_rss,omitzero"`
	PeakRSSByComm   map[string]aggregate.PeakRSS  `json:"peak_rss_by_comm,omitempty"`
	JobPeakLower    uint64                        `json:"job_peak_lower,omitzero"`
	JobPeakUpper    uint64                        `json:"job_peak_upper,omitzero"`
	PeakRingBytes   uint64                        `json:"peak_ring_bytes,omitzero"`
	Unbudgeted      bool                          `json:"unbudgeted,omitempty"`
	Postmortems     map[string]uint64             `json:"-"`
	Targets         []aggregate.Target            `json:"-"`
}

func newHeader(kind Kind, snapshot *aggregate.Snapshot, options ProfileOptions) *header {
	running := []int{}
	for _, p := range snapshot.Processes {
		if !p.Exited {
			running = append(running, p.PID)
		}
	}
	return &header{
		Running: running, LiveAtExit: snapshot.LiveAtExit && kind != KindSnapshot,
		Kind: kind, Run: snapshot.Run, Start: snapshot.Start.UTC(),
		Health: (*savedHealth)(options.Health), Coverage: saveCoverage(snapshot),
	}
}

func (h *header) attach(p *profile.Profile) error {
	text, err := json.Marshal(h)
	if err != nil {
		return fmt.Errorf("encode the profile's header: %w", err)
	}
	p.Comments = append(p.Comments, headerPrefix+string(text))
	var total aggregate.Coverage
	for _, c := range h.Coverage {
		total = total.Plus(aggregate.Coverage{Sampled: c.Sampled, Elapsed: c.Elapsed})
	}
	if total.Elapsed > 0 {
		p.Comments = append(p.Comments, coverageComment(total))
	}
	return nil
}

// readHeader returns an empty header for a profile from another tool, or a merge of several.
func readHeader(p *profile.Profile, allowed *allowance) (*header, error) {
	var found []string
	for _, comment := range p.Comments {
		var version int
		if _, err := fmt.Sscanf(comment, pprofile.VersionFormat, &version); err == nil && version > pprofile.Version {
			return nil, fmt.Errorf("it has format version %d, and this allocprof reads up to %d: upgrade allocprof", version, pprofile.Version)
		}
		if text, ok := strings.CutPrefix(comment, headerPrefix); ok {
			found = append(found, text)
		}
	}
	head := &header{}
	if len(found) == 1 {
		if err := allowed.chargeHeader(found[0]); err != nil {
			return nil, err
		}
		if err := json.Unmarshal([]byte(found[0]), head); err != nil {
			return nil, fmt.Errorf("its header is corrupt (%w): copy or take it again", err)
		}
	}
	if head.Details != nil && len(head.Details.History) > maxMoments {
		return nil, limitError("its history has more than " + human.Count(maxMoments) + " moments")
	}
	return head, nil
}
