package cpython

import (
	"github.com/allocprof/allocprof/internal/stack/recipe"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/symbolize"
)

// reader serves one process.
type reader struct {
	*build
	process    runtimes.Process
	recipe     recipe.Recipe
	recipeData threadData
	// source is the last that qualify read for this sample.
	source source

	// The sample in hand, leaf first.
	frames []runtimes.Frame
	calls  []loopCall
}

// loopCall is one native call of the interpreter's loop, which runs the frames up to end.
type loopCall struct {
	end int
	// address is in that call's native frame, or 0 if it is not known.
	address uint64
}

// Frames puts each call's Python frames in the place of the native frame that holds its address.
// That needs no symbol, so it is right in a stripped build, and however the loop was compiled.
func (r *reader) Frames(out, walk []runtimes.Frame, sample *runtimes.Sample) []runtimes.Frame {
	whole := r.parse(sample)
	if len(r.frames) == 0 {
		return append(out, walk...)
	}
	calls, placed := r.calls, 0
	for i, frame := range walk {
		own := frame.IsNative() && r.owns(frame.PC)
		if own && !whole && len(calls) == 0 {
			break // the chain was cut, and what is left of it lies somewhere from here on
		}
		for len(calls) > 0 && frame.IsNative() && frame.SP <= calls[0].address && isBelow(calls[0].address, walk[i+1:], own) {
			out, placed, calls = append(out, r.frames[placed:calls[0].end]...), calls[0].end, calls[1:]
		}
		if !own {
			out = append(out, frame)
		}
	}
	sample.Truncated = !whole
	return append(out, r.frames[placed:]...) // beyond the end of a stack that is truncated
}

// isBelow reports whether an address lies below a frame's callers. It is otherwise if there are none.
func isBelow(address uint64, callers []runtimes.Frame, otherwise bool) bool {
	for i := range callers {
		if callers[i].IsNative() {
			return address < callers[i].SP
		}
	}
	return otherwise
}

// parse reads the output of Recipe, and reports whether that has the whole chain.
func (r *reader) parse(sample *runtimes.Sample) (whole bool) {
	r.frames, r.calls = r.frames[:0], r.calls[:0]
	defer func() { r.source = source{} }()
	output := sample.Captured
	cframe, _ := output.Word()
	for {
		address, ok := output.Word()
		if address == 0 {
			return ok
		}
		entryWord, _ := output.Word()
		instruction, _ := output.Word()
		codeAddress, ok := output.Word()
		isEntry := r.entry == 0 || byte(entryWord>>(r.entry%8*8)) == r.entryValue
		if ok && isEntry && r.hasEntryFrames() {
			r.calls = append(r.calls, loopCall{len(r.frames), address})
			continue
		}
		hash, saved, ok := parseCode(&output)
		if !ok {
			return false
		}
		r.add(r.lookUp(hash, codeAddress, saved), codeAddress, instruction)
		if isEntry {
			r.calls = append(r.calls, loopCall{len(r.frames), cframe})
			cframe, _ = sample.Stack.Word(cframe + uint64(r.previousCFrame))
		}
	}
}

func (r *reader) add(c *code, address, instruction uint64) {
	if c == nil || c.firstLine == 0 { // the interpreter's own glue, as around __init__, has no line
		return
	}
	index := int(int32(instruction))
	if r.minor > 10 {
		index = int(int64(instruction-address-uint64(r.size)) >> 1)
	}
	r.frames = append(r.frames, runtimes.Frame{Source: symbolize.Line{Function: c.name, File: c.file, Line: c.line(r.minor, index)}})
}
