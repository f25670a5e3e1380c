package aggregate

import (
	"fmt"
	"hash/maphash"
	"math"
	"time"
)

// File is a mapped file that frames point into. Frames share one *File for each ID.
type File struct {
	// ID is the same for the same contents on every host: the build ID, or else a hash.
	// It is empty for code with no identity across processes, and for the markers.
	ID string
	// Key names the file to the symbolizer. It equals ID wherever there is one.
	Key     string
	Path    string
	BuildID string
}

// Frame is a call site: the file offset of the call instruction's last byte.
// For generated code, which has no file, Offset is the address.
type Frame struct {
	File   *File
	Offset uint64
}

// GeneratedCodePath is the Path of a File that stands for a process's generated code.
const GeneratedCodePath = "[jit]"

var addressSeed = maphash.MakeSeed()

// PublicOffset is the Offset to show or store. The address of generated code would reveal a running
// process's layout, so its page number is replaced by a hash that is the same only within this run.
func (f Frame) PublicOffset() uint64 {
	const pageBits, hashBits = 12, 28
	if f.File == nil || f.File.Path != GeneratedCodePath {
		return f.Offset
	}
	page := maphash.Comparable(addressSeed, f.Offset>>pageBits) >> (64 - hashBits)
	return page<<pageBits | f.Offset&(1<<pageBits-1)
}

// Markers stand in a stack where frames are unknown. Their name is their File's Path.
var (
	// Truncated is the root of a stack that could not be finished.
	Truncated = Frame{File: &File{Path: "[truncated]"}}
	// Lost is the whole stack of bytes whose sample did not reach the profiler.
	Lost = Frame{File: &File{Path: "[lost]"}}
	// Other is the whole stack of bytes whose own stack has no room in the tables.
	Other = Frame{File: &File{Path: "[other]"}}
	// Expired is the whole stack of bytes that were counted under another stack, since forgotten.
	Expired = Frame{File: &File{Path: "[expired]"}}
	// Profiler is the whole stack of pages that the inline hook touched for itself. It is never a suspect.
	Profiler = Frame{File: &File{Path: "[allocprof]"}}
	// BeforeAttach and Unexplained are the whole stacks of resident bytes that no sample stands for:
	// as many as were resident when sampling began, and any beyond those.
	BeforeAttach = Frame{File: &File{Path: "[before attach]"}}
	Unexplained  = Frame{File: &File{Path: "[unexplained]"}}
)

// Stack is an interned, immutable call stack, leaf first.
type Stack struct {
	// ID is a hash of the frames that is the same across restarts, ASLR and hosts. With a frame
	// of generated code in it, it is the same only within one process.
	ID     uint64
	Frames []Frame
	// Memory is set if the stack made pages resident, and is then part of the ID.
	Memory Memory
}

// IsRemainder reports whether the stack is BeforeAttach or Unexplained, which no sample has.
func (s *Stack) IsRemainder() bool {
	return len(s.Frames) > 0 && (s.Frames[0] == BeforeAttach || s.Frames[0] == Unexplained)
}

// Label is the ID as the label stack_id has it: 16 hexadecimal digits.
func (s *Stack) Label() string { return fmt.Sprintf("%016x", s.ID) }

// Estimate is a sum of weighted samples.
type Estimate struct {
	Bytes, Objects float64
	// Variance is that of Bytes; zero when every block was certain to be sampled.
	Variance float64
}

// Margin is half the width of the 95% interval around Bytes.
func (e Estimate) Margin() float64 { return 1.96 * math.Sqrt(max(e.Variance, 0)) }

// Plus returns the estimate of both e and other.
func (e Estimate) Plus(other Estimate) Estimate {
	return Estimate{e.Bytes + other.Bytes, e.Objects + other.Objects, e.Variance + other.Variance}
}

func validProbability(probability float64) float64 {
	if probability > 0 && probability < 1 {
		return probability
	}
	return 1
}

// weigh returns what one sampled block stands for.
func weigh(size uint64, probability float64) Estimate {
	bytes := float64(size) / probability
	return Estimate{bytes, 1 / probability, bytes * bytes * (1 - probability)}
}

// ProcessInfo says what a process is and how it is watched.
type ProcessInfo struct {
	PID  int
	Comm string
	// Labels holds the optional labels: executable, systemd_unit, container_id, namespace, pod
	// and service_name. The map is never changed once it is handed over.
	Labels    map[string]string
	Allocator string
	// Hook is "uprobe", "inline", "usdt" or NoHook.
	Hook string
	// Partial is set when the process is watched only in windows. Its allocated bytes are then
	// those of the windows, and it has no live bytes.
	Partial bool
}

// Site is what one process allocated at one stack or, if Stack.Memory is set, made resident there.
// Where samples name their thread, a stack has a site for each name.
type Site struct {
	Stack *Stack
	// Thread is a thread's name or, past 64 names in a process, its ThreadPool or OtherThreads.
	Thread          string
	Allocated, Live Estimate
	// Peak is what was live here at the snapshot's PeakTime.
	Peak Estimate
	// OwnPeak is what was live here at the PeakTime of its process.
	OwnPeak Estimate
	// ShortLived is what was freed within ShortLife of its allocation.
	ShortLived Estimate
	// AllocRate and Growth are the bytes by which Allocated and Live changed in each second that was
	// sampled, over about the last 10 s.
	AllocRate, Growth float64
	// Resident and ResidentGrowth are as Live and Growth, for pages. A site has these or those.
	Resident       Estimate
	ResidentGrowth float64
	// Copied and Unhooked are the bytes of Resident in such pages: see Page.
	Copied, Unhooked float64
	// Lifetimes is filled only on request.
	Lifetimes *Lifetimes
	// Suspect is set, if Lifetimes is, where the site looks like a leak.
	Suspect *Suspect
	// History is set with SnapshotOptions.History, if the site has ever held anything.
	History *SiteHistory
	// evidence is for JudgeTogether.
	evidence *evidence
	// disowned is the bytes of Resident that DisownPage was called for.
	disowned float64
}

// Block is one live sampled block.
type Block struct {
	// ID is never reused within a run, and survives a realloc whose result is sampled too.
	ID            uint64
	Address, Size uint64
	Born          time.Time
	Stack         *Stack
	Thread        string
	// Probability is the chance that the block had of being sampled.
	Probability float64
}

// Estimate returns what the block stands for.
func (b Block) Estimate() Estimate { return weigh(b.Size, validProbability(b.Probability)) }

// ProcessSnapshot is one process's part of a Snapshot.
type ProcessSnapshot struct {
	ProcessInfo
	// Exited is set once the process has ended. Its sites then have live bytes only with
	// SnapshotOptions.LiveAtExit.
	Exited bool
	// ExitTime is when it ended; for Folded ones, when the last did. PeakTime is when it held the most.
	ExitTime, PeakTime time.Time
	// StartTime is that of Heap.Start.
	StartTime time.Time
	// MeanCost is the share of a core that hooks have taken from it, over all of its time.
	MeanCost float64
	// MeanCPURatio is the same as a share of the process's own CPU time, or 0 if that is unknown.
	MeanCPURatio float64
	// UnseenVariance is the part of the variance of its sites' Live that is for blocks that thinning may have hidden.
	UnseenVariance float64
	// ExitStatus says how it ended.
	ExitStatus ExitStatus
	// LiveSince is set if the process has been Partial and no longer is. Its live bytes cover only
	// what was allocated since that time.
	LiveSince time.Time
	// Folded is the number of ended processes that this entry sums up, with PID 0. It is zero for
	// a single process.
	Folded int
	// Coverage is of the time that Allocated is of, to within a Tick.
	Coverage Coverage
	Sites    []Site
	// Account is set with SnapshotOptions.Resident, if the process's pages are sampled and it has any.
	Account *Account
	// Blocks is filled only on request, and only while the process runs. It is sorted by ID.
	Blocks []Block
}

// Snapshot is a copy of the model at one moment. It shares nothing mutable with the Heap.
type Snapshot struct {
	// Run tells this run's block IDs from those of any other.
	Run         string
	Start, Time time.Time
	// Interval is the mean number of bytes between samples that was asked for.
	Interval  uint64
	Processes []ProcessSnapshot
	// Delta is set when Allocated covers only the time from Start, which is then not the run's.
	Delta bool
	// LiveAtExit is that of the SnapshotOptions.
	LiveAtExit bool
	// PeakTime is when the running processes together held the most. In a snapshot of one
	// process, it is when that process did.
	PeakTime time.Time
	// History is filled only on request, oldest first. It covers all processes, whatever the
	// snapshot's filter, and must not be changed.
	History []Moment
}
