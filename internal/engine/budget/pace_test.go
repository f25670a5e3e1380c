package budget

import (
	"testing"
	"time"
)

func TestCutOffsSlowWindowsButNeverStopThem(t *testing.T) {
	const cpu, span = 20 * time.Millisecond, time.Hour
	windowsWith := func(cutOffEvery time.Duration) (windows int) {
		var pace WindowPace
		for elapsed := time.Duration(0); elapsed < span; elapsed += time.Second / 10 {
			now := time.Unix(1000, 0).Add(elapsed)
			if elapsed%cutOffEvery == 0 {
				pace.Charge(cpu, now)
			}
			if !now.Before(pace.Next()) {
				pace.Open(now)
				pace.Charge(cpu, now)
				windows++
			}
		}
		return windows
	}
	affordable := int(span / windowCPU.timeToPay(cpu))
	for cutOffEvery, want := range map[time.Duration]int{span: affordable, 2 * windowCPU.timeToPay(cpu): affordable / 2, time.Second: affordable / 4} {
		if got := windowsWith(cutOffEvery); got < want-2 || got > want+2 {
			t.Errorf("with a cut-off every %v there are %d windows, want %d", cutOffEvery, got, want)
		}
	}
}
