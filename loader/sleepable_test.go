package loader

import (
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"github.com/allocprof/allocprof/internal/testenv"
)

// test/kerneltest runs these programs, on guests that have NUMA balancing.
func TestSleepableUprobeProgramsLoad(t *testing.T) {
	testenv.Root(t)
	for _, mayTailCall := range []bool{false, canSleepableProgramsTailCall()} {
		s := &Sampler{config: Config{Interval: 512 << 10, LiveBlocks: 1024}, types: btf.NewCache()}
		must(t, s.configure())
		must(t, s.makeUprobesSleepable(mayTailCall))
		loaded, err := ebpf.NewCollectionWithOptions(s.spec, ebpf.CollectionOptions{Cache: s.types})
		if err != nil {
			t.Fatalf("mayTailCall=%v: %v", mayTailCall, explain("load BPF", err))
		}
		loaded.Close()
	}
}
