package exporter

import (
	"encoding/binary"
	"encoding/json"
	"maps"
	"math"
	"reflect"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// details is what a saved profile holds beyond pprof's own fields.
type details struct {
	// Checksum ties the rest to the samples, as pprof keeps comments when it filters a profile.
	Checksum string    `json:"checksum"`
	PeakTime time.Time `json:"peak_time"`
	// Processes lists all sites in the order of the samples.
	Processes []savedProcess `json:"processes"`
	History   []savedMoment  `json:"history,omitempty"`
}

type savedProcess struct {
	PID          int                  `json:"pid"`
	Comm         string               `json:"comm"`
	Allocator    string               `json:"allocator,omitempty"`
	Hook         string               `json:"hook,omitempty"`
	Exited       bool                 `json:"exited,omitempty"`
	Folded       int                  `json:"folded,omitempty"`
	Account      *savedAccount        `json:"account,omitempty"`
	Sites        []savedSite          `json:"sites"`
	StartTime    time.Time            `json:"start_time,omitzero"`
	ExitTime     time.Time            `json:"exit_time,omitzero"`
	PeakTime     time.Time            `json:"peak_time,omitzero"`
	MeanCost     float64              `json:"mean_cost,omitzero"`
	MeanCPURatio float64              `json:"mean_cpu_ratio,omitzero"`
	ExitStatus   aggregate.ExitStatus `json:"exit_status,omitzero"`
	Partial      bool                 `json:"partial,omitempty"`
	LiveSince    time.Time            `json:"live_since,omitzero"`
	// Pasts and Lefts are by the index of the site.
	Pasts map[int]savedPast `json:"pasts,omitempty"`
	Lefts map[int]savedPast `json:"lefts,omitempty"`
}

// savedSite is a site as JSON, without what its sample holds. A field that is zero is left out.
type savedSite aggregate.Site

func (s *savedSite) MarshalJSON() ([]byte, error) {
	fields := map[string]any{}
	for _, m := range model.HeapMeasures {
		if e := saveEstimate(*m.Site((*aggregate.Site)(s))); m.Variance != "" {
			fields[m.Variance] = e[2]
		} else {
			fields[m.Name] = e
		}
		if m.Rate != nil {
			fields[m.RateKey] = math.Round(*m.Rate((*aggregate.Site)(s)))
		}
	}
	fields["copied"], fields["unhooked"] = math.Round(s.Copied), math.Round(s.Unhooked)
	if s.OwnPeak != s.Peak {
		fields["own_peak"] = new(saveEstimate(s.OwnPeak))
	}
	if s.Suspect != nil {
		fields["suspect_bytes"], fields["suspect_ns"] = math.Round(s.Suspect.Grown), s.Suspect.Over
	}
	if s.Lifetimes != nil {
		fields["ages"], fields["lifetimes"] = saveHistogram(s.Lifetimes.Ages), saveHistogram(s.Lifetimes.Freed)
	}
	maps.DeleteFunc(fields, func(_ string, value any) bool { return reflect.ValueOf(value).IsZero() })
	return json.Marshal(fields)
}

// UnmarshalJSON leaves the bytes and objects that the sample holds at zero.
func (s *savedSite) UnmarshalJSON(text []byte) error {
	var fields map[string]json.RawMessage
	err := json.Unmarshal(text, &fields)
	read := func(key string, into any) {
		if fields[key] != nil && err == nil {
			err = json.Unmarshal(fields[key], into)
		}
	}
	for _, m := range model.HeapMeasures {
		var e savedEstimate
		if m.Variance != "" {
			read(m.Variance, &e[2])
		} else {
			read(m.Name, &e)
		}
		*m.Site((*aggregate.Site)(s)) = e.restore()
		if m.Rate != nil {
			read(m.RateKey, m.Rate((*aggregate.Site)(s)))
		}
	}
	ownPeak := saveEstimate(s.Peak)
	read("own_peak", &ownPeak)
	s.OwnPeak = ownPeak.restore()
	var suspect aggregate.Suspect
	s.Lifetimes = &aggregate.Lifetimes{}
	read("copied", &s.Copied)
	read("unhooked", &s.Unhooked)
	read("ages", &s.Lifetimes.Ages)
	read("lifetimes", &s.Lifetimes.Freed)
	read("suspect_bytes", &suspect.Grown)
	read("suspect_ns", &suspect.Over)
	if suspect.Over > 0 {
		s.Suspect = &suspect
	}
	return err
}

type savedMoment struct {
	Time      time.Time     `json:"time"`
	Live      savedEstimate `json:"inuse"`
	Allocated float64       `json:"allocated"`
	Unlisted  float64       `json:"unlisted,omitzero"`
	Usage     savedUsage    `json:"usage,omitzero"`
	// Stacks[i] is what was live at the stack of sample Samples[i].
	Samples []int           `json:"samples"`
	Stacks  []savedEstimate `json:"stacks"`
}

// savedEstimate is bytes, objects and variance.
type savedEstimate [3]float64

func saveEstimate(e aggregate.Estimate) savedEstimate {
	return savedEstimate{math.Round(e.Bytes), math.Round(e.Objects), math.Round(e.Variance)}
}

func (e savedEstimate) restore() aggregate.Estimate {
	return aggregate.Estimate{Bytes: e[0], Objects: e[1], Variance: e[2]}
}

// saveHistogram leaves off the empty buckets at the end.
func saveHistogram(h aggregate.Histogram) (used []float64) {
	for i, bytes := range h {
		if h[i] = math.Round(bytes); h[i] != 0 {
			used = h[:i+1]
		}
	}
	return used
}

func checksum(p *profile.Profile) string {
	digest := xxhash.New()
	var word [8]byte
	for _, sample := range p.Sample {
		for _, value := range sample.Value {
			binary.LittleEndian.PutUint64(word[:], uint64(value))
			digest.Write(word[:])
		}
	}
	return strconv.FormatUint(digest.Sum64(), 16)
}

func newDetails(snapshot *aggregate.Snapshot, p *profile.Profile, names *model.Namer) *details {
	d := &details{Checksum: checksum(p), PeakTime: snapshot.PeakTime.UTC()}
	sampleOf, samples := map[*aggregate.Stack]int{}, 0
	for _, process := range snapshot.Processes {
		saved := savedProcess{
			PID: process.PID, Comm: human.Text(process.Comm), Allocator: process.Allocator, Hook: process.Hook,
			Exited: process.Exited, Folded: process.Folded, Account: saveAccount(process.Account), Sites: make([]savedSite, len(process.Sites)),
			StartTime: process.StartTime.UTC(), ExitTime: process.ExitTime.UTC(), PeakTime: process.PeakTime.UTC(), MeanCost: process.MeanCost,
			MeanCPURatio: process.MeanCPURatio, ExitStatus: process.ExitStatus, LiveSince: process.LiveSince.UTC(),
			Partial: process.Partial, Pasts: map[int]savedPast{}, Lefts: map[int]savedPast{},
		}
		for i, site := range model.JudgeLines(process.Sites, names) {
			saved.Sites[i], sampleOf[site.Stack] = savedSite(site), samples
			samples++
			if h := site.History; h != nil {
				if saved.Pasts[i] = savePast(h.Past, snapshot); len(h.Left) > 0 {
					saved.Lefts[i] = savePast(h.Left, snapshot)
				}
			}
		}
		d.Processes = append(d.Processes, saved)
	}
	list := func(stacks []aggregate.StackLive) (samples []int, held []savedEstimate) {
		for _, s := range stacks {
			if sample, ok := sampleOf[s.Stack]; ok {
				samples, held = append(samples, sample), append(held, saveEstimate(s.Live))
			}
		}
		return samples, held
	}
	for _, m := range snapshot.History {
		saved := savedMoment{
			Time: m.Time.UTC(), Live: saveEstimate(m.Live), Allocated: math.Round(m.Allocated), Unlisted: math.Round(m.Unlisted),
			Usage: saveUsage(m.Usage),
		}
		saved.Samples, saved.Stacks = list(m.Stacks)
		d.History = append(d.History, saved)
	}
	return d
}

// fits reports whether the details describe these very samples.
func (d *details) fits(p *profile.Profile) bool {
	if d == nil {
		return false
	}
	sites := 0
	for _, process := range d.Processes {
		sites += len(process.Sites)
	}
	return sites == len(p.Sample) && d.Checksum == checksum(p)
}

// restore fills a snapshot from details that fit. sites has one entry for each sample.
func (d *details) restore(snapshot *aggregate.Snapshot, samples []*profile.Sample, sites []aggregate.Site) {
	snapshot.PeakTime = d.PeakTime
	list := func(samples []int, held []savedEstimate) (stacks []aggregate.StackLive) {
		for i, sample := range samples {
			if sample >= 0 && sample < len(sites) && i < len(held) {
				stacks = append(stacks, aggregate.StackLive{Stack: sites[sample].Stack, Live: held[i].restore()})
			}
		}
		return stacks
	}
	for _, saved := range d.History {
		snapshot.History = append(snapshot.History, aggregate.Moment{
			Time: saved.Time, Live: saved.Live.restore(), Allocated: saved.Allocated, Stacks: list(saved.Samples, saved.Stacks), Unlisted: saved.Unlisted,
			Usage: saved.Usage.restore(),
		})
	}
	next := 0
	for _, saved := range d.Processes {
		end := next + len(saved.Sites)
		process := aggregate.ProcessSnapshot{Exited: saved.Exited, Folded: saved.Folded, Account: saved.Account.restore(), Sites: sites[next:end:end]}
		if end > next {
			process.ProcessInfo = processOf(samples[next])
		}
		process.Partial = process.Partial || saved.Partial
		process.PID, process.Comm, process.Allocator, process.Hook = saved.PID, saved.Comm, saved.Allocator, saved.Hook
		process.StartTime, process.ExitTime, process.PeakTime, process.MeanCost = saved.StartTime, saved.ExitTime, saved.PeakTime, saved.MeanCost
		process.MeanCPURatio, process.ExitStatus, process.LiveSince = saved.MeanCPURatio, saved.ExitStatus, saved.LiveSince
		for i, site := range saved.Sites {
			whole, sampled := (*aggregate.Site)(&site), &process.Sites[i]
			whole.Stack, whole.Thread = sampled.Stack, sampled.Thread
			for _, m := range model.HeapMeasures {
				if m.Variance != "" {
					m.Site(whole).Bytes, m.Site(whole).Objects = m.Site(sampled).Bytes, m.Site(sampled).Objects
				}
			}
			if past, has := saved.Pasts[i]; has {
				whole.History = &aggregate.SiteHistory{Past: past.restore(snapshot), Left: saved.Lefts[i].restore(snapshot)}
			}
			*sampled = *whole
		}
		snapshot.Processes, next = append(snapshot.Processes, process), end
	}
}
