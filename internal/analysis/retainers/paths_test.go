package retainers

import (
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/model/holder"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestSharedBlocksHaveAPathFromEachRoot(t *testing.T) {
	for flag, want := range map[string][]string{
		"-g":  {"g_config → current: table", "g_session → session → session.recent: table", "g_history → link ×1,000 → link.table: table"},
		"-g0": {"g_config → 24 B block", "g_session → 24 B block ×2", "g_history → 24 B block ×1,001"},
	} {
		t.Run(flag, func(t *testing.T) {
			result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/shared.c", flag)).Process.Pid, Options{})
			if shared := result.Roots[0]; shared.Name != "[shared by g_config, g_session and others]" || !slices.Equal(shared.Holds[0].Paths, want) {
				t.Errorf("want the paths %q:\n%s", want, reportOf(result))
			}
			if result.Root("g_queue").Retained.Objects != 1000 {
				t.Errorf("a word on a stack takes blocks from g_queue:\n%s", reportOf(result))
			}
			if p := reopen(t, result); !strings.HasSuffix(reportOf(result), holder.Table(p.Holders, p.Estimated)) {
				t.Errorf("the file has\n%s", holder.Table(p.Holders, p.Estimated))
			}
		})
	}
}

func TestANumberHoldsOnlyWhatNoTypedPointerDoes(t *testing.T) {
	result := mustAnalyze(t, start(t, testenv.Build(t, "testdata/shared.c", "-DNOTE")).Process.Pid, Options{})
	if result.Root("g_session").Retained.Objects != 1 || result.Root("g_note").Retained.Objects != 2 || result.Root(Unreachable).Retained.Objects != 0 {
		t.Errorf("want the session under g_session, and the other block under g_note:\n%s", reportOf(result))
	}
}
