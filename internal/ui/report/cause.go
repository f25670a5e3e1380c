package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// A function is named beside a part if it has a fairShare of it, and as its cause if it has mostShare.
const fairShare, mostShare = 0.2, 0.5

// attribute names the function that has the most bytes, if that is over minShare of all rows' bytes.
func attribute(r *model.Profile, verb string, minShare float64, getBytes func(*model.Row) float64) string {
	bytes, largest, total := map[string]float64{}, "", 0.0
	for i := range r.Rows {
		row := &r.Rows[i]
		rowBytes := getBytes(row)
		if rowBytes == 0 || !row.HasStack() {
			continue
		}
		name := headOf(row)
		total += rowBytes
		bytes[name] += rowBytes
		if bytes[name] > bytes[largest] {
			largest = name
		}
	}
	if largest == "" || bytes[largest] <= minShare*total {
		return ""
	}
	return verb + " " + largest
}

// attributeBlocks names the function whose live blocks explain the most growth in RSS.
func attributeBlocks(r *model.Profile, minShare float64) string {
	return attribute(r, Verb(""), minShare, func(row *model.Row) float64 { return row.GetResidentLive().Bytes })
}

// attributePages names the function that has added the most pages of a kind, which must not be a heap.
func attributePages(r *model.Profile, a *model.Account, memory aggregate.Memory, minShare float64) string {
	return attribute(r, Verb(memory), minShare, func(row *model.Row) float64 {
		if row.Memory() != memory {
			return 0
		}
		return a.Added(row)
	})
}

// asMajority turns an attribution, which may be empty, into a clause of the cause.
func asMajority(attribution string) string {
	if attribution == "" {
		return ""
	}
	return ", most of it " + attribution
}

func headOf(row *model.Row) string {
	frame := row.Head()
	if frame.Line > 0 {
		return frame.Function + " (" + frame.Place() + ")"
	}
	return frame.Function
}

// Verb says what a stack has done to its memory.
func Verb(memory aggregate.Memory) string {
	switch {
	case memory == "":
		return "allocated by"
	case memory.IsHeap():
		return "first touched by"
	}
	return "touched by"
}

// Kind names a row's pages in a word or three.
func Kind(row *model.Row) string {
	if row.IsHint() {
		return string(row.Memory()) + " (hint)"
	}
	return string(row.Memory())
}

// cause judges the processes of one name that grew most, such as a server's workers.
func cause(r *model.Profile, a *model.Account) (sentence, next string) {
	subject, most := "RSS", r.Processes[0]
	if a.Several {
		growth := map[string]float64{}
		for _, p := range r.Processes {
			growth[p.Comm] += p.Growth()
		}
		comm := slices.MaxFunc(r.Processes, func(x, y *model.Process) int { return cmp.Compare(growth[x.Comm], growth[y.Comm]) }).Comm
		r = r.Part(func(p *model.Process) bool { return p.Comm == comm })
		a, most = r.Account(), worst(r)
		if subject = most.String(); len(r.Processes) > 1 {
			subject = fmt.Sprintf("%s ×%d", comm, len(r.Processes))
		}
	}
	sentence, flags := judge(r, a, most, subject)
	switch {
	case flags == nil:
	case !most.Exited:
		next = strings.Replace(flags.running, "PID", strconv.Itoa(most.PID), 1)
	default:
		next = flags.exited
	}
	if most.ExitStatus.IsKilled() {
		sentence = fmt.Sprintf("%s %s at an RSS of %s. Until then: %s", most, most.ExitStatus, human.Bytes(float64(most.Account.Now.RSS())), sentence)
	}
	return sentence, next
}

// worst is the process to look into: the one that holds most of the largest row.
func worst(r *model.Profile) *model.Process {
	held := func(row *model.Row) float64 {
		if !row.HasStack() || row.GivesWay() {
			return 0
		}
		return row.GetResidentLive().Bytes + row.Resident.Bytes - row.Copied
	}
	shares := map[*model.Process]float64{}
	if rows := model.Top(r.Groups(), held); len(rows) > 0 {
		for _, row := range rows[0].Members {
			shares[row.Process] += held(row)
		}
	}
	return slices.MaxFunc(r.Processes, func(x, y *model.Process) int {
		return cmp.Or(cmp.Compare(shares[x], shares[y]), cmp.Compare(x.Growth(), y.Growth()))
	})
}

// command is the next depth for a process that runs, and for one that has exited.
type command struct{ running, exited string }

var (
	findHolders  = &command{"allocprof retainers -p PID", "allocprof -retainers -- COMMAND"}
	followBlocks = &command{"allocprof -p PID -hook inline", "allocprof -- COMMAND"}
	sampleMore   = &command{"allocprof -p PID -max-rate 0", "allocprof -max-rate 0 -- COMMAND"}
	lookAgain    = &command{"allocprof -p PID -interval 64KiB", "allocprof -interval 64KiB -- COMMAND"}
)

func judge(r *model.Profile, a *model.Account, p *model.Process, subject string) (string, *command) {
	grown := a.Total.Change + a.Swap.Change - a.Profiler.Change
	if grown < max(leastGrowth, leastGrowthShare*a.Total.Now.Bytes) {
		if suspects := model.Suspects(r.Groups()); len(suspects) > 0 && suspects[0].Memory() == "" {
			return fmt.Sprintf("%s has hardly grown, but blocks allocated by %s pile up unwritten: likely a leak.", subject, headOf(&suspects[0].Row)), findHolders
		}
		if peak := passedPeak(r, p, subject); peak != "" {
			return peak, nil
		}
		if subject != "RSS" {
			return "No process has grown by much.", nil
		}
		if p.ExitStatus.IsKilled() {
			return "RSS had been steady since the attach, so its memory is from before that.", findHolders
		}
		return "RSS has not grown by much.", findHolders
	}
	grew := fmt.Sprintf("%s grew by %s", subject, human.Bytes(grown))
	if a.Copied > mostShare*grown {
		writer := asMajority(attribute(r, "written by", mostShare, a.GetAddedCopies))
		return grew + " in copy-on-write pages" + writer + ": a process is writing to memory that it shares since a fork.", nil
	}
	parts := []*model.Part{&a.Heap, &a.Runtime, &a.Anon, &a.Stacks, &a.Shared, &a.Files, &a.Unexplained, &a.Swap}
	mostly := func(memory aggregate.Memory) string { return asMajority(attributePages(r, a, memory, mostShare)) }
	switch slices.MaxFunc(parts, func(x, y *model.Part) int { return int(math.Copysign(1, x.Change-y.Change)) }) {
	case &a.Runtime:
		return explainRuntimeGrowth(r, grew)
	case &a.Anon:
		return grew + " outside any known allocator" + mostly(aggregate.AnonMemory) + ": likely a mapping.", lookAgain
	case &a.Stacks:
		if a.NewThreads > 0 {
			return fmt.Sprintf("%s in stacks: likely threads, of which it has %d more.", grew, a.NewThreads), lookAgain
		}
		return grew + " in stacks" + mostly(aggregate.StackMemory) + ": likely deep calls, or threads that are never joined.", lookAgain
	case &a.Shared:
		return grew + " in shared memory" + mostly(aggregate.SharedMemory) + ": likely a shared mapping that fills.", lookAgain
	case &a.Files:
		if peak := passedPeak(r, p, subject); peak != "" {
			return peak, nil
		}
		if grown-a.Files.Change >= max(leastGrowth, a.Files.Change/2) || a.LiveElsewhere > grown {
			return fmt.Sprintf("%s, with %s in mapped files as its largest part: see the rows for the rest.", grew, human.Bytes(a.Files.Change)), findHolders
		}
		return grew + " in mapped files, whose pages the kernel can take back: likely no leak.", nil
	case &a.Swap:
		return grew + ", most of it now in swap: likely memory that is no longer used.", findHolders
	case &a.Unexplained:
		return grew + " with no fault to show for it: likely huge pages that the kernel filled in, or locked memory.", lookAgain
	}
	return explainHeapGrowth(r, a, p, grew)
}

// explainHeapGrowth names a function only on the evidence of live blocks, never of page faults.
func explainHeapGrowth(r *model.Profile, a *model.Account, p *model.Process, grew string) (string, *command) {
	inUse := a.Live.Change + a.Overhead.Change
	switch {
	case !p.FollowsBlocks():
		return grew + " in its allocator's pages: a leak or fragmentation, which only a live heap can tell apart.", followBlocks
	case a.Unhooked.Change > inUse+a.Kept.Change && !p.LiveSince.IsZero():
		return grew + " in its allocator's pages, while its live heap was not measured: a leak or fragmentation.", followBlocks
	case a.Unhooked.Change > inUse+a.Kept.Change && a.Thinned > mostShare*a.Unhooked.Change:
		return grew + " in its allocator's pages, while too few of its allocations were sampled: a leak or fragmentation.", sampleMore
	case a.Unhooked.Change > inUse+a.Kept.Change:
		return grew + " in its allocator's pages, outside the sampled blocks: likely blocks from before the attach that are being filled, or ones that the hook missed.", findHolders
	case inUse >= a.Kept.Change-a.Kept.Now.Margin():
		return grew + " in live blocks" + asMajority(attributeBlocks(r, mostShare)) + ": likely a leak, or a cache that is filling.", findHolders
	}
	return grew + " in pages that its allocator keeps, with few live blocks in them: likely fragmentation, or a peak that has passed.", findHolders
}

// passedPeak is for a process that has exited with little. An interpreter frees what a script has leaked as it ends.
func passedPeak(r *model.Profile, p *model.Process, subject string) string {
	var peak, left float64
	for i := range r.Rows {
		peak, left = peak+r.Rows[i].Peak.Bytes, left+r.Rows[i].Live.Bytes
	}
	if !p.Exited || peak < max(2*left, left+4*leastGrowth) {
		return ""
	}
	mostly, largest := "", model.Top(r.Groups(), model.Peak.Bytes)[0]
	if largest.HasStack() && largest.Peak.Bytes > mostShare*peak {
		mostly = ", most of it allocated by " + headOf(&largest.Row)
	}
	return fmt.Sprintf("%s ended small, but live blocks peaked at %s%s: likely a passing need, or a leak that was freed at the exit.", subject, human.Bytes(peak), mostly)
}
