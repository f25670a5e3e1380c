package e2e

import "testing"

func TestHotScratchBufferHidesNoOtherSite(t *testing.T) {
	t.Parallel()
	binary := build(t, "scratch.c")
	eachHook(t, func(t *testing.T, hook string) {
		program := start(t, binary, "50000")
		s := attach(t, program.Process.Pid, "-hook", hook, "-max-rate", "100")
		program.Advance("thinned")
		s.heap() // empties the ring, whose own thinning applies to every site
		program.Advance("done")
		if bytes := s.stop().under("keep_block").total("inuse_space"); bytes != 100*mib {
			t.Errorf("keep_block has %d live bytes, expected 100 MiB", bytes)
		}
		if total := loadJSONView(t, s.getProfilePath()).Total; total["peak"].Bytes > total["live"].Bytes+16*mib {
			t.Errorf("the peak is %+v, and live bytes are %+v", total["peak"], total["live"])
		}
	})
}

func TestIntervalCoversBlocksThatThinningHid(t *testing.T) {
	t.Parallel()
	program := start(t, build(t, "scratch.c"), "1000000", "keep some")
	s := attach(t, program.Process.Pid, "-hook", "inline")
	program.Advance("thinned")
	program.Advance("done")
	s.stop()
	view := loadJSONView(t, s.getProfilePath())
	// The bound is the kernel's count of mapped memory, so it does not fail by chance.
	if live := view.Total["live"]; live.Bytes+live.Margin < 120*mib {
		t.Errorf("live bytes are %+v, which does not cover 120 MiB", live)
	}
}
