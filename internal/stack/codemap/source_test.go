package codemap

import (
	"slices"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/symbolize"
)

func TestSourceFramesAreNamedUntilTheyAreInNoStack(t *testing.T) {
	symbols := symbolize.New(symbolize.Options{})
	defer symbols.Close()
	files := NewFiles(symbols, nil, nil)
	kept, dropped := symbolize.Line{Function: "Cache.put", File: "a.py", Line: 10}, symbolize.Line{Function: "main", File: "b.py", Line: 3}
	keptFrame, droppedFrame := files.SourceFrame("python", kept), files.SourceFrame("python", dropped)
	files.Collect(nil, nil, []*aggregate.File{keptFrame.File}, nil)

	if got := symbols.Resolve(keptFrame.File.Key, keptFrame.Offset); !slices.Equal(got, []symbolize.Line{kept}) || files.SourceFrame("python", kept) != keptFrame {
		t.Errorf("the frame in a stack is now %v", got)
	}
	if got := symbols.Resolve(droppedFrame.File.Key, droppedFrame.Offset); got != nil || files.sourceLines != 1 {
		t.Errorf("the other is still %v, and %d lines are kept", got, files.sourceLines)
	}
	if again := files.SourceFrame("python", dropped); *again.File != *droppedFrame.File || again.Offset != droppedFrame.Offset {
		t.Errorf("it came back as %v, so its stacks have new IDs", again)
	}
	files.sourceLines = MaxSourceLines
	if over := files.SourceFrame("python", symbolize.Line{Function: "new"}); over.File.ID != "" || files.Unopened != 1 {
		t.Errorf("a full table gave %v, and counted %d", over.File, files.Unopened)
	}
}
