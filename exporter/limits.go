package exporter

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/google/pprof/profile"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// A profile's parts refer to each other by number and compress well, so a tiny file can describe
// gigabytes. A real one cannot, since each of its samples differs from the last. So the memory that a file may
// take is in proportion to its size.
const (
	maxFileBytes = 1 << 30
	// maxFieldBytes limits one sample or string. The longest is a header with details.
	maxFieldBytes = 1 << 28
	maxSamples    = 5_000_000
	// maxStackFunctions counts inlined functions too.
	maxStackFunctions = 1 << 16
	maxStackText      = 1 << 26
	maxMoments        = 1 << 12
	// maxTotal leaves room in an int64 for the sums and differences of totals, and for their margins.
	maxTotal = 1 << 60

	baseMemory, memoryPerFileByte = 64 << 20, 2048
)

// What each part of a file is reckoned to take, in bytes, once it is parsed, restored and named.
const (
	sampleMemory, labelMemory, numberMemory = 640, 128, 16
	// entryMemory is for a location, line, function, mapping or sample type.
	entryMemory  = 192
	stringMemory = 32
	// Text that is shared takes no more memory, but every use of it takes time.
	sharedTextDiscount = 8
)

// Field numbers of profile.proto.
const (
	sampleField, locationField, stringField = 2, 4, 6
	sampleLabelField, locationLineField     = 3, 4
)

// limitError says which limit a file is past.
type limitError string

func (e limitError) Error() string {
	return string(e) + ": take it again, of fewer processes or with a larger -interval"
}

// allowance counts what a file unfolds to.
type allowance struct {
	fileBytes int
	spent     float64
}

func (a *allowance) spend(bytes float64) error {
	a.spent += bytes
	if limit := baseMemory + memoryPerFileByte*float64(a.fileBytes); a.spent > limit {
		return limitError(fmt.Sprintf("it unfolds to more than %s, the limit for a file of %s",
			human.Bytes(limit), human.Bytes(float64(a.fileBytes))))
	}
	return nil
}

// scan charges for what parsing will take, without keeping the message, and returns its length.
func (a *allowance) scan(r io.Reader) (length int, err error) {
	in, samples := bufio.NewReaderSize(r, 1<<16), 0
	var contents []byte
	for {
		head, err := in.Peek(maxHeadBytes)
		if err != nil && err != io.EOF {
			return 0, err
		}
		if len(head) == 0 {
			return length, nil
		}
		number, headSize, size, err := fieldHead(head)
		switch {
		case err != nil:
			return 0, err
		case size > maxFieldBytes:
			return 0, errForeign
		}
		if length += headSize + int(size); length > maxFileBytes {
			return 0, limitError("it unpacks to more than " + human.Bytes(maxFileBytes))
		}
		if err := a.spend(2 * float64(size)); err != nil {
			return 0, err
		}
		contents = slices.Grow(contents[:0], headSize+int(size))[:headSize+int(size)]
		if _, err := io.ReadFull(in, contents); err != nil {
			return 0, err
		}
		if number == sampleField {
			samples++
		}
		if samples > maxSamples {
			return 0, limitError("it has more than " + human.Count(maxSamples) + " samples")
		}
		if err := a.spend(memoryOf(number, contents[headSize:])); err != nil {
			return 0, err
		}
	}
}

const maxHeadBytes = 2 * binary.MaxVarintLen64

// fieldHead reads a field's tag, and its value or else the size of its contents.
func fieldHead(data []byte) (number protowire.Number, headSize int, size uint64, err error) {
	number, kind, tagSize := protowire.ConsumeTag(data)
	rest := tagSize
	switch {
	case tagSize < 0:
	case kind == protowire.BytesType:
		size, rest = protowire.ConsumeVarint(data[tagSize:])
	default:
		rest = protowire.ConsumeFieldValue(number, kind, data[tagSize:])
	}
	if err := protowire.ParseError(rest); errors.Is(err, io.ErrUnexpectedEOF) {
		return 0, 0, 0, err
	} else if err != nil {
		return 0, 0, 0, errForeign
	}
	return number, tagSize + rest, size, nil
}

// memoryOf reckons a field of a profile.
func memoryOf(number protowire.Number, contents []byte) float64 {
	switch number {
	case stringField:
		return stringMemory
	case locationField:
		lines, _ := countParts(contents, locationLineField)
		return entryMemory * (1 + lines)
	case sampleField:
		labels, numbers := countParts(contents, sampleLabelField)
		return sampleMemory + labelMemory*labels + numberMemory*numbers
	}
	// It may be a packed list of comments.
	return entryMemory + stringMemory*float64(len(contents))
}

// countParts counts a message's fields of one number, and the integers in the others.
func countParts(message []byte, wanted protowire.Number) (parts, integers float64) {
	for len(message) > 0 {
		number, _, size := protowire.ConsumeField(message)
		if size < 0 {
			// The parser will stop here too, unless it is laxer.
			return parts + float64(len(message)), integers
		}
		if number == wanted {
			parts++
		} else {
			integers += countVarints(message[:size]) - 1 // less the tag
		}
		message = message[size:]
	}
	return parts, integers
}

func countVarints(data []byte) (count float64) {
	for _, b := range data {
		count += float64(1 - b>>7)
	}
	return count
}

// chargeText charges for the strings that a profile's tables refer to.
func (a *allowance) chargeText(p *profile.Profile) error {
	text := 0
	for _, f := range p.Function {
		text += len(f.Name) + len(f.SystemName) + len(f.Filename)
	}
	for _, t := range p.SampleType {
		text += len(t.Type)
	}
	for _, comment := range p.Comments {
		text += len(comment)
	}
	for _, m := range p.Mapping {
		text += len(m.File)
	}
	for _, location := range p.Location {
		text += textOf(location)
	}
	return a.spend(float64(text))
}

// textOf is the length of what names a location.
func textOf(location *profile.Location) (length int) {
	for _, line := range location.Line {
		length += len(line.Function.Name) + len(line.Function.SystemName) + len(line.Function.Filename)
	}
	if m := location.Mapping; m != nil {
		length += len(m.File) * max(len(location.Line), 1)
	}
	return length
}

// chargeStacks charges for spelling out each sample's stack and labels.
func (a *allowance) chargeStacks(p *profile.Profile, kind Kind) error {
	texts := make(map[*profile.Location]int, len(p.Location))
	for _, location := range p.Location {
		texts[location] = textOf(location)
	}
	previous := &profile.Sample{}
	for _, sample := range p.Sample {
		functions, text := 0, 0
		// The blocks of a site stand together, and are shown as one.
		if kind != KindSnapshot || !sameSite(sample, previous) {
			for _, location := range sample.Location {
				functions, text = functions+max(len(location.Line), 1), text+texts[location]
			}
		}
		if functions > maxStackFunctions || text > maxStackText {
			return limitError(fmt.Sprintf("a stack in it has more than %s frames, or %s of names",
				human.Count(maxStackFunctions), human.Bytes(maxStackText)))
		}
		if err := a.spend(float64(functions*numberMemory + text/sharedTextDiscount + labelTextMemory(sample))); err != nil {
			return err
		}
		previous = sample
	}
	return nil
}

// labelTextMemory counts a label that holds a stack, as those of retainers do, by its frames too.
func labelTextMemory(sample *profile.Sample) (bytes int) {
	for name, values := range sample.Label {
		for _, value := range values {
			if len(name)+len(value) > labelMemory {
				bytes += len(name) + len(value) + numberMemory*strings.Count(value, ";")
			}
		}
	}
	return bytes
}

// chargeHeader charges for decoding JSON, in which "{}," can stand for a whole site.
func (a *allowance) chargeHeader(text string) error {
	return a.spend(float64(strings.Count(text, "{")*sampleMemory + strings.Count(text, ",")*stringMemory))
}

// magnitude sums figures without their signs, and so bounds every total that can be made of them.
type magnitude float64

func (m *magnitude) add(figures ...float64) {
	for _, figure := range figures {
		*m += magnitude(math.Abs(figure))
	}
}

func (m *magnitude) addEstimates(estimates ...savedEstimate) {
	for _, e := range estimates {
		m.add(e[0], e[1], math.Sqrt(math.Abs(e[2])))
	}
}

var errTooLarge = errors.New("its figures add up to more than 2^60, which no heap does: copy or take it again")

// checkTotals refuses figures whose sum could overflow.
func checkTotals(p *profile.Profile, head *header) error {
	columns := make([]magnitude, len(p.SampleType))
	for _, sample := range p.Sample {
		for i, value := range sample.Value {
			columns[i].add(float64(value))
		}
	}
	var rest magnitude
	rest.add(float64(p.Period), float64(p.DurationNanos))
	for _, variance := range head.UnseenVariance {
		rest.add(math.Sqrt(math.Abs(variance)))
	}
	for _, c := range head.Coverage {
		rest.add(c.Sampled, c.Elapsed)
	}
	if h := head.Health; h != nil {
		rest.add(h.Bytes, float64(h.Calls), float64(h.Samples), float64(h.Thinned), float64(h.Truncated),
			float64(h.FoldedProcesses), float64(h.ExpiredSites), float64(h.Gaps))
		for _, count := range h.Drops {
			rest.add(float64(count))
		}
	}
	if slices.Max(append(columns, rest, head.Details.magnitude())) > maxTotal {
		return errTooLarge
	}
	return nil
}

// magnitude is that of the sites, or of the largest moment.
func (d *details) magnitude() (largest magnitude) {
	if d == nil {
		return 0
	}
	for _, process := range d.Processes {
		largest.add(float64(process.Folded), process.MeanCost)
		if a := process.Account; a != nil {
			largest.addUsage(a.Start)
			largest.addUsage(a.Now)
			largest.add(a.Duplicate, a.Returned, a.Excess)
			if a.Blocks != nil {
				largest.add(a.Blocks.Overhead, a.Blocks.Older)
			}
		}
		for i := range process.Sites {
			s := (*aggregate.Site)(&process.Sites[i])
			for _, m := range model.HeapMeasures {
				largest.addEstimates(saveEstimate(*m.Site(s)))
				if m.Rate != nil {
					largest.add(*m.Rate(s))
				}
			}
			largest.add(cmp.Or(s.Suspect, &aggregate.Suspect{}).Grown, s.Copied, s.Unhooked)
			largest.addEstimates(saveEstimate(s.OwnPeak))
			largest += process.Pasts[i].magnitude() + process.Lefts[i].magnitude()
			largest.add(s.Lifetimes.Ages[:]...)
			largest.add(s.Lifetimes.Freed[:]...)
		}
	}
	for _, moment := range d.History {
		var m magnitude
		m.add(moment.Allocated, moment.Unlisted)
		m.addUsage(moment.Usage)
		m.addEstimates(moment.Live)
		m.addEstimates(moment.Stacks...)
		largest = max(largest, m)
	}
	return largest
}
