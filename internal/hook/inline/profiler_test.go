package inline

import (
	"sync"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/loader"
)

type sizeIn struct {
	pid  int
	size uint64
}

type blockIn struct {
	pid int
	loader.Block
}

// profiler is a small one, which counts blocks by their process and size.
type profiler struct {
	t        testing.TB
	settings Settings
	// die ends it without a word to its processes' libraries, but for the closing of their rings.
	die func()

	mu      sync.Mutex
	sampler *loader.Sampler
	// stopped keeps it from reading in the background.
	stopped, dead bool
	sizes         map[blockIn]uint64
	tallies       map[sizeIn]tally
	// variance estimates that of the objects of all sizes together.
	variance                     float64
	thinned, stackless, replaced int
	threads                      map[string]int
	lost                         hook.Lost
	dropped                      sync.Map
}

func newProfiler(t testing.TB, s Settings) *profiler {
	pr := &profiler{t: t, sizes: map[blockIn]uint64{}, tallies: map[sizeIn]tally{}, threads: map[string]int{}}
	s.Server = must(ring.NewServer(ring.Config{Interval: s.Interval, Segments: s.segments(), Report: pr, Wake: func() {}}))(t)
	s.Address = must(s.Server.Listen(nil))(t).Address
	pr.settings = s
	pr.die = sync.OnceFunc(func() {
		pr.locked(func() { pr.dead = true })
		s.Server.Close()
	})
	t.Cleanup(pr.die)
	go func() {
		for dead := false; !dead; time.Sleep(5 * time.Millisecond) {
			pr.locked(func() {
				if dead = pr.dead; !pr.stopped {
					pr.drain()
				}
			})
		}
	}()
	return pr
}

func (pr *profiler) locked(f func()) {
	pr.mu.Lock()
	defer pr.mu.Unlock()
	f()
}

func (pr *profiler) stop() { pr.locked(func() { pr.stopped = true }) }

func (pr *profiler) drain() {
	if pr.dead {
		return
	}
	pr.settings.Server.Collect()
	pr.settings.Server.Read(0, cputime.Monotonic()+uint64(time.Second), pr)
	if pr.sampler == nil {
		return
	}
	pr.sampler.Drain(time.Now(), func(event loader.Event) {
		switch e := event.(type) {
		case *loader.Freed:
			pr.OnFree(e)
		case *loader.Sample:
			pr.OnSample(e)
		}
	})
}

func (pr *profiler) OnFree(freed *loader.Freed) {
	block := blockIn{freed.PID, freed.Block}
	if size, ok := pr.sizes[block]; ok {
		seen := pr.tallies[sizeIn{freed.PID, size}]
		seen.live--
		pr.tallies[sizeIn{freed.PID, size}] = seen
		delete(pr.sizes, block)
	}
}

func (pr *profiler) OnSample(s *loader.Sample) {
	pr.OnFree(&loader.Freed{PID: s.PID, Block: s.MovedFrom})
	seen := pr.tallies[sizeIn{s.PID, s.Size}]
	pr.tallies[sizeIn{s.PID, s.Size}] = tally{seen.made + 1, seen.live + 1, seen.objects + 1/s.Probability}
	pr.sizes[blockIn{s.PID, s.Block}] = s.Size
	pr.variance += (1 - s.Probability) / (s.Probability * s.Probability)
	pr.thinned += int(flag(s.Thinned))
	pr.stackless += int(flag(len(s.Stack) == 0))
	pr.replaced += int(flag(s.Replaces != loader.Block{}))
	pr.threads[string(s.Thread[:6])]++
}

func (pr *profiler) OnLost(lost hook.Lost) {
	pr.lost = hook.Lost{Bytes: pr.lost.Bytes + lost.Bytes, Samples: pr.lost.Samples + lost.Samples, Frees: pr.lost.Frees || lost.Frees, Children: pr.lost.Children || lost.Children}
}

func (pr *profiler) Drop(reason string, count uint64) {
	if count > 0 {
		pr.dropped.Store(reason, true)
	}
}

func (pr *profiler) hasDropped(reason string) bool {
	_, dropped := pr.dropped.Load(reason)
	return dropped
}

func (pr *profiler) Fail(effect string, err error) { pr.t.Error(effect, err) }
func (*profiler) Warn(string, string, ...any)      {}
func (*profiler) OnOpened(hook.Opened)             {}
func (*profiler) OnCode(hook.Code)                 {}
