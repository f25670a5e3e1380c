package codemap

import (
	"sync"

	"github.com/cespare/xxhash/v2"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/symbolize"
)

// MaxSourceLines limits the distinct frames of all runtimes together. Any more show as the runtime's name.
const MaxSourceLines = 1 << 18

// sourceFile has the frames that a runtime has named in one source file. It is collected like any
// other code, once it is in no stack.
type sourceFile struct {
	offsets map[sourcePlace]uint64
	lines   sync.Map // by offset, for the symbolizer
}

type sourcePlace struct {
	function string
	line     int
}

type sourceKey struct{ runtime, path string }

// SourceFrame returns the frame for a line that a runtime has named. It is made of the names alone,
// so a stack has the same ID in every process.
func (f *Files) SourceFrame(runtime string, line symbolize.Line) aggregate.Frame {
	c, place := f.sources[sourceKey{runtime, line.File}], sourcePlace{line.Function, line.Line}
	if c != nil {
		if offset, known := c.source.offsets[place]; known {
			return aggregate.Frame{File: c.model, Offset: offset}
		}
	}
	if f.sourceLines >= MaxSourceLines {
		f.Unopened++
		return aggregate.Frame{File: f.named("[" + runtime + "]").model}
	}
	if c == nil {
		c = f.addSource(sourceKey{runtime, line.File})
	}
	offset := (xxhash.Sum64String(line.Function) + uint64(line.Line)) & (1<<39 - 1)
	for {
		if _, taken := c.source.lines.LoadOrStore(offset, []symbolize.Line{line}); !taken {
			break
		}
		offset++
	}
	c.source.offsets[place] = offset
	f.sourceLines++
	return aggregate.Frame{File: c.model, Offset: offset}
}

func (f *Files) addSource(key sourceKey) *code {
	id, source := key.runtime+":"+key.path, &sourceFile{offsets: map[sourcePlace]uint64{}}
	c := &code{model: &aggregate.File{ID: id, Key: id, Path: "[" + key.runtime + "]"}, source: source}
	f.codes[id], f.sources[key] = c, c
	f.symbols.AddTable(id, func(offset uint64) []symbolize.Line {
		found, _ := source.lines.Load(offset)
		lines, _ := found.([]symbolize.Line)
		return lines
	})
	return c
}

// collectSources follows the collection of codes.
func (f *Files) collectSources() {
	for key, c := range f.sources {
		if f.codes[c.model.Key] != c {
			f.sourceLines -= len(c.source.offsets)
			delete(f.sources, key)
		}
	}
}
