package report

import (
	"errors"
	"flag"
	"math"
	"strconv"

	"github.com/allocprof/allocprof/internal/model"
)

// Options says how rows are chosen and printed. The zero Options are the defaults.
type Options struct {
	Frames Frames
	// Thread is as for Profile.OnlyThread, or empty for all.
	Thread string
	// ByThread gives each thread or pool rows of its own.
	ByThread bool
}

// Define defines -frames, -thread and -by-thread.
func (o *Options) Define(flags *flag.FlagSet) {
	o.Frames.Define(flags)
	flags.StringVar(&o.Thread, "thread", "", "show only the threads of this `name`, pool or pattern: 'worker-*'")
	flags.BoolVar(&o.ByThread, "by-thread", false, "give each thread, or pool of threads, rows of its own")
}

// Choose returns the part of a profile that is to be shown. See Profile.OnlyThread for the error.
func (o Options) Choose(p *model.Profile) (*model.Profile, error) {
	if o.Thread == "" {
		return p, nil
	}
	return p.OnlyThread(o.Thread)
}

// Groups returns the rows that a view lists.
func (o Options) Groups(p *model.Profile) []*model.Group {
	if o.ByThread {
		return p.GroupByThread()
	}
	return p.Groups()
}

// Frames is how many frames of a row are printed, from its head. Zero leaves that to each view.
type Frames int

const allFrames Frames = math.MaxInt32

// Define defines -frames.
func (f *Frames) Define(flags *flag.FlagSet) {
	flags.Func("frames", "print this `number` of frames in each row, from your own first one; 0 prints all (default a few)", func(text string) error {
		n, err := strconv.ParseUint(text, 10, 31)
		if text != "all" && err != nil {
			return errors.New("give a number such as 10, or 0 for all")
		}
		if *f = Frames(n); n == 0 {
			*f = allFrames
		}
		return nil
	})
}

// Or returns the number that was asked for, or else the view's usual one.
func (f Frames) Or(usual int) int {
	if f == 0 {
		return usual
	}
	return int(f)
}
