package report

import (
	"fmt"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
)

// runtimeRemedy says how to look inside a runtime's heap. next may be nil.
type runtimeRemedy struct {
	advice string
	next   *command
}

var javaRemedy = runtimeRemedy{
	"A JVM touches new pages up to -Xmx with no leak; a class histogram shows what is live.",
	&command{"jcmd PID GC.class_histogram", "java -XX:+HeapDumpOnOutOfMemoryError ARGS"},
}

var runtimeRemedies = map[aggregate.Memory]runtimeRemedy{
	aggregate.PythonHeap: {
		"With PYTHONMALLOC=malloc, allocprof samples its objects and names the line.",
		&command{"PYTHONMALLOC=malloc allocprof -- COMMAND", "PYTHONMALLOC=malloc allocprof -- COMMAND"},
	},
	aggregate.GoHeap:           {"Go's own heap profile, from runtime/pprof, names the line.", &command{running: "go tool pprof http://HOST/debug/pprof/heap"}},
	aggregate.JavaHeap:         javaRemedy,
	aggregate.JavaSharedHeap:   javaRemedy,
	aggregate.V8Heap:           {"V8's own heap profile names the line.", &command{"node --heap-prof SCRIPT", "node --heap-prof SCRIPT"}},
	aggregate.RubyHeap:         {advice: "ObjectSpace.dump_all shows what is live."},
	aggregate.PHPHeap:          {advice: "memory_get_usage and the memprof extension show what is live."},
	aggregate.DotNetHeap:       {"A GC dump shows what is live.", &command{running: "dotnet-gcdump collect -p PID"}},
	aggregate.OtherRuntimeHeap: {advice: "The runtime's own heap profiler shows what is live."},
}

// listRuntimeHeaps returns the kinds of runtime heap that the profile has, the largest first.
func listRuntimeHeaps(r *model.Profile) (kinds []aggregate.Memory) {
	byKind := model.GroupBy(r.Rows, func(row *model.Row) model.Key { return model.Key{Memory: row.Memory()} })
	for _, group := range model.Top(byKind, model.Resident.Bytes) {
		if group.Key.Memory.Runtime() != "" {
			kinds = append(kinds, group.Key.Memory)
		}
	}
	return kinds
}

func labelRuntimeHeaps(r *model.Profile) string {
	kinds := listRuntimeHeaps(r)
	if len(kinds) == 0 || slices.ContainsFunc(kinds, func(kind aggregate.Memory) bool { return kind.Runtime() != kinds[0].Runtime() }) {
		return "runtime heaps"
	}
	return kinds[0].Runtime() + " heap"
}

// explainRuntimeGrowth names the runtime, and no function: the code that faults a page in is usually making garbage.
func explainRuntimeGrowth(r *model.Profile, grew string) (string, *command) {
	kind := listRuntimeHeaps(r)[0]
	remedy := runtimeRemedies[kind]
	return fmt.Sprintf("%s in the %s heap, whose objects allocprof does not sample. %s", grew, kind.Runtime(), remedy.advice), remedy.next
}
