package jobmemory

import "testing"

func TestLowerBoundNeedsConsecutivePolls(t *testing.T) {
	var job Job
	for _, total := range []uint64{10, 900, 900, 50, 60, 800, 800} {
		job.AddPoll(total)
	}
	job.Interrupt()
	job.AddPoll(800)
	if lower := job.GetBounds(nil, 0).Lower; lower != 60 {
		t.Errorf("got %d, expected 60", lower)
	}
}

func TestUpperBoundDoesNotDependOnOverlap(t *testing.T) {
	var job Job
	for _, bytes := range []uint64{100, 1, 90, 2, 80} {
		job.AddExit(Peak{Bytes: bytes, Final: true}, 3)
	}
	if upper := job.GetBounds(nil, 120).Upper; upper != 100+90+80 {
		t.Errorf("got %d, expected the sum of the 3 largest peaks", upper)
	}
	job.AddExit(Peak{Bytes: 5}, 1)
	if upper := job.GetBounds([]Peak{{Bytes: 5}}, 120).Upper; upper != 120+120+100 {
		t.Errorf("got %d, expected each peak that is not final to count as 120", upper)
	}
}
