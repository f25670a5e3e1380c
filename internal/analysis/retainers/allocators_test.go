package retainers

import (
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestMallocsThatNoTableKnows(t *testing.T) {
	const refused, partial = "refused", "the graph is partial"
	for name, c := range map[string]struct {
		flags string
		// alone and sampled are what the report says without samples and with them.
		alone, sampled string
		hasUnreachable bool
	}{
		"replacement":              {"", refused, partial, false},
		"stripped replacement":     {"-s", refused, partial, false},
		"replacement beside glibc": {"-DBESIDE_GLIBC", "may not pass it on", partial, false},
		"wrapper":                  {"-DWRAP -DBESIDE_GLIBC", "wraps glibc's malloc", "allocated at new_node", true},
		"hidden":                   {"-s -fvisibility=hidden", "heap is empty", partial, true},
		"hidden beside glibc":      {"-s -fvisibility=hidden -DBESIDE_GLIBC", "anonymous memory is outside", "sampled outside", true},
	} {
		t.Run(name, func(t *testing.T) {
			flags := append(strings.Fields(c.flags), "testdata/own_malloc.c")
			program := start(t, testenv.Build(t, "testdata/many.c", flags...), "4000", "30000")
			withSamples := trackList(program)
			alone, err := tryAnalyze(t, program.Process.Pid, Options{})
			if c.alone == refused {
				if err == nil || !strings.Contains(err.Error(), "uses the malloc of many") {
					t.Errorf("without samples: got %v", err)
				}
			} else if err != nil {
				t.Fatal(err)
			} else if text := reportOf(alone); !strings.Contains(text, c.alone) || strings.Contains(text, "; unreachable:") != c.hasUnreachable {
				t.Errorf("without samples, want %q:\n%s", c.alone, text)
			}
			sampled := mustAnalyze(t, program.Process.Pid, withSamples)
			if text := reportOf(sampled); !strings.Contains(text, c.sampled) || sampled.Partial && sampled.Total != (Amount{Objects: 1000, Bytes: 88000}) {
				t.Errorf("with samples, want %q:\n%s", c.sampled, text)
			}
			if name == "wrapper" && (len(sampled.Notes) > 0 || sampled.Root(Unreachable).Retained.Bytes < 1000) {
				t.Errorf("want the lost block, and no doubt:\n%s", reportOf(sampled))
			}
		})
	}
}
