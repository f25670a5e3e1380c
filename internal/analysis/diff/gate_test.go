package diff

import (
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

func judge(t *testing.T, a, b *model.Profile, limit flagvalue.Growth) (bool, string) {
	t.Helper()
	verdict, err := compare(t, a, b).Gate(limit)
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	verdict.Write(&text)
	fromVerdict := regexp.MustCompile(`(?ms)^(PASS|FAIL).*`).FindString(text.String())
	return verdict.Failed, strings.Join(strings.Fields(fromVerdict), " ")
}

func TestGate(t *testing.T) {
	_, _, files := example(t)
	for limit, want := range map[flagvalue.Growth]string{
		{Share: 0.2}:      "FAIL: live changed by +63 MiB (+572.8%), over the limit of 20%. To blame: +64 MiB app: buffer_resize app.c:5 < main",
		{Share: 6}:        "PASS: live changed by +63 MiB (+572.8%), within the limit of 600%.",
		{Bytes: 63 * mib}: "PASS: live changed by +63 MiB (+572.8%), over the limit of 63 MiB only within sampling noise; a smaller -interval narrows it.",
	} {
		if failed, got := judge(t, files[0], files[1], limit); got != want || failed != strings.HasPrefix(want, "FAIL") {
			t.Errorf("%v: failed is %v, with\n%s\nwant\n%s", limit, failed, got, want)
		}
	}
	_, empty := newRun(t).take()
	if _, err := compare(t, files[0], empty).Gate(flagvalue.Growth{}); err == nil {
		t.Error("a build that was not profiled passes")
	}
}

func TestGateIgnoresTheRoundingOfPages(t *testing.T) {
	for grown, want := range map[float64]bool{2: false, 8192: true} {
		a, b := model.Take(reporttest.Mapper()), model.Take(reporttest.Mapper())
		b.Rows[slices.IndexFunc(b.Rows, func(row model.Row) bool { return row.Memory() != "" })].Resident.Bytes += grown
		result, err := Compare(a, b, model.Resident)
		if err != nil {
			t.Fatal(err)
		}
		if verdict, err := result.Gate(flagvalue.Growth{}); err != nil || verdict.Failed != want {
			t.Errorf("growth of %v bytes gives %+v, %v", grown, verdict, err)
		}
	}
}

// Growth that is exactly at the limit fails one time in 40, and growth well above it always does.
func TestGateAllowsForNoise(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	build := func(blocks int) *model.Profile {
		r := newRun(t)
		for range blocks {
			if random.IntN(64) == 0 {
				r.Sample(r.p, aggregate.Allocation{Size: 64, Probability: 1. / 64}, "item")
			}
		}
		_, file := r.take()
		return file
	}
	const trials, blocks = 100, 6400
	var atLimit, above int
	for range trials {
		base := build(blocks)
		if failed, _ := judge(t, base, build(2*blocks), flagvalue.Growth{Share: 1}); failed {
			atLimit++
		}
		if failed, _ := judge(t, base, build(4*blocks), flagvalue.Growth{Share: 1}); failed {
			above++
		}
	}
	// 2.5 are expected, with a standard deviation of 1.6.
	if atLimit > 8 || above < trials {
		t.Errorf("of %d builds, %d at the limit fail, and %d at twice that", trials, atLimit, above)
	}
}

func TestGateChecksPeakRSS(t *testing.T) {
	type byComm = map[string]aggregate.PeakRSS
	build := func(peakMiB uint64, helper aggregate.PeakRSS) *model.Profile {
		r := newRun(t)
		r.Sample(r.p, aggregate.Allocation{Size: mib}, "item")
		_, file := r.take()
		file.Health = &aggregate.Health{PeakRSS: peakMiB * mib, PeakRSSByComm: byComm{"helper": helper}}
		return file
	}
	final, rising := aggregate.PeakRSS{Bytes: 10 * mib, Final: true}, aggregate.PeakRSS{Bytes: 10 * mib}
	grown := aggregate.PeakRSS{Bytes: 60 * mib}
	for name, test := range map[string]struct {
		a, b     *model.Profile
		expected string
	}{
		"the largest process doubles":       {build(100, final), build(200, final), "FAIL: peak RSS changed by +100 MiB"},
		"it stays within the limit":         {build(100, final), build(120, final), "PASS"},
		"a smaller process grows":           {build(100, final), build(100, grown), "FAIL: peak RSS of helper changed by +50 MiB"},
		"its earlier peak was not observed": {build(100, rising), build(100, grown), "PASS"},
	} {
		if _, text := judge(t, test.a, test.b, flagvalue.Growth{Share: 0.2}); !strings.HasPrefix(text, test.expected) {
			t.Errorf("%s: got %q, expected %q", name, text, test.expected)
		}
	}
}

func TestGateRefusesToPassWhatThinningMayHide(t *testing.T) {
	build := func(thinned bool) *model.Profile {
		r := newRun(t)
		r.Sample(r.p, aggregate.Allocation{Size: 50 * mib}, "keep")
		if thinned {
			r.p.Free(r.Sample(r.p, aggregate.Allocation{Size: mib, Probability: 1. / 8192, Thinned: true}, "scratch"), time.Time{})
		}
		_, file := r.take()
		file.Health = &aggregate.Health{Thinned: 1}
		return file
	}
	if _, err := compare(t, build(false), build(false)).Gate(flagvalue.Growth{Share: 0.2}); err != nil {
		t.Error(err)
	}
	if _, err := compare(t, build(false), build(true)).Gate(flagvalue.Growth{Share: 0.2}); err == nil || !strings.Contains(err.Error(), "-max-rate") {
		t.Errorf("got %v, expected an error that names -max-rate", err)
	}
}
