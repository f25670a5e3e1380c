package inline

import (
	"bytes"
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/internal/process/proc"
)

var (
	// ErrNotReady means that the dynamic linker has not finished with the library. Try again soon.
	ErrNotReady = hook.ErrNotReady
	// ErrDormant means that the library was injected once, but sees no calls now. Inject wakes it.
	ErrDormant = errors.New("the inline hook is mapped but not in use")
	// ErrBusy means that another profiler has the process.
	ErrBusy = errors.New("another allocprof is using this process's inline hook: stop that one first")
)

// The values of allocprof_state.
const (
	stateLoading = iota
	stateReady
	stateDormant
)

const epochStep = 1 << 48

// Drops counts what the hook has left out, and no ring has told of, since this Control's profiler took
// over. Bytes are weighted.
type Drops struct {
	// Undelivered samples came while the process had neither a ring nor probes.
	Undelivered, UndeliveredBytes uint64
	// TableFull samples found no room among the live blocks, and so were not reported.
	TableFull, TableFullBytes uint64
}

// Control steers the library in one process, until that exits or calls exec. It is safe for concurrent use.
type Control struct {
	mu    sync.Mutex
	image *image
	// clock and stackTop are for the library's variables of those names.
	clock, stackTop uint64
	// earlier holds the counters as a previous profiler left them.
	earlier, latest Drops
	// filterErr says why the process's seccomp filters could not be read.
	filterErr error
}

// Open takes control of the library behind the executable mapping m. Close any earlier Control
// of the process first.
func Open(p *proc.Process, library *objfile.File, m proc.Mapping) (*Control, error) {
	mem, err := openMemory(p)
	if err != nil {
		return nil, err
	}
	c := &Control{}
	if c.image, err = openImage(mem, library, m); err == nil {
		err = c.takeOver(p)
	}
	if err != nil {
		mem.file.Close()
		return nil, err
	}
	return c, nil
}

func (c *Control) takeOver(p *proc.Process) error {
	switch state, err := c.image.get("state"); {
	case errors.Is(err, proc.ErrGone):
		return err
	case err != nil || state == stateLoading:
		return ErrNotReady
	case state == stateDormant:
		return ErrDormant
	case state != stateReady:
		return fmt.Errorf("the inline hook has the invalid state %d: restart the process", state)
	}
	err := c.image.lock()
	if err != nil {
		return err
	}
	if c.clock, err = findClock(p, c.image.memory); err != nil {
		return err
	}
	if c.stackTop, err = c.image.get("stack_top"); c.stackTop == 0 && err == nil {
		c.stackTop, err = p.StackStart()
		err = cmp.Or(err, c.image.set(assignment{"tls_bytes", programTLS(p)}))
	}
	if err == nil {
		err = c.updatePermissions(p)
	}
	if err == nil && (c.isSet("confirmed") || c.isSet("attached")) {
		c.earlier, err = c.readDrops()
	}
	return err
}

// programTLS returns the size of the program's own thread-local variables, if they lie between a
// thread's stack and its pointer. Those of a library may be elsewhere.
func programTLS(p *proc.Process) uint64 {
	file, err := p.OpenFile("exe", os.O_RDONLY)
	if err != nil {
		return 0
	}
	program, err := objfile.New(file, "exe")
	if err != nil {
		return 0
	}
	defer program.Close()
	for _, segment := range program.ELF.Progs {
		if segment.Type == elf.PT_TLS && program.ELF.Machine == elf.EM_X86_64 {
			return segment.Memsz
		}
	}
	return 0
}

func (c *Control) isSet(name string) bool {
	value, _ := c.image.get(name) // the process has gone, which the next write shows
	return value != 0
}

// HasRing reports whether the process has a ring of that server's.
func (c *Control) HasRing(server *ring.Server) bool {
	token, _ := c.image.get("token")
	return token == server.Token && c.isSet("ring")
}

// readAddress returns the address that the process was last given.
func (c *Control) readAddress() (ring.Address, error) {
	ownerUID, ownerErr := c.image.get("owner")
	socketFile, err := c.image.get("socket_file")
	return ring.Address{OwnerUID: ownerUID, SocketFile: socketFile}, cmp.Or(ownerErr, err)
}

// CheckRingCalls says why the process may not make the system calls for a ring, or returns nil.
func (c *Control) CheckRingCalls() error {
	allowed, _ := c.image.get("allowed")
	denied, _ := c.image.get("denied")
	switch {
	case allowed&^denied&ringPermissions == ringPermissions:
		return nil
	case c.filterErr != nil:
		return fmt.Errorf("its seccomp filter cannot be read: %w", c.filterErr)
	}
	return errors.New("its seccomp filter forbids a system call that a ring needs")
}

// getRingError returns the error with which the process has failed to create a ring, or nil.
func (c *Control) getRingError() error {
	errno, _ := c.image.get("ring_errno") // 0 if the process has gone
	if errno == 0 {
		return nil
	}
	return fmt.Errorf("it has failed to create a ring: %w", unix.Errno(errno))
}

// Stalled reports whether the process has failed to get a ring, or has given its ring up.
func (c *Control) Stalled() bool {
	return c.isSet("unreachable") || c.Drops().Undelivered > 0 && !c.isSet("ring")
}

// lock keeps other profilers away until the memory is closed, or this process dies.
func (i *image) lock() error {
	err := unix.FcntlFlock(i.file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: int64(i.base), Len: 1})
	if err == unix.EAGAIN {
		return ErrBusy
	}
	return err
}

// findClock returns the address of clock_gettime in the process's vDSO.
func findClock(p *proc.Process, mem memory) (uint64, error) {
	const maxBytes = 1 << 20
	mappings, err := p.Maps()
	if err != nil {
		return 0, err
	}
	if i := slices.IndexFunc(mappings, func(m proc.Mapping) bool { return m.Path == "[vdso]" }); i >= 0 {
		m := mappings[i]
		data, err := mem.read(m.Start, int(min(m.End-m.Start, maxBytes)))
		if err != nil {
			return 0, err
		}
		vdso, err := objfile.Parse(bytes.NewReader(data), int64(len(data)), m.Path)
		if err != nil {
			return 0, err
		}
		for symbol := range vdso.Symbols(elf.SHT_DYNSYM) {
			if offset, ok := vdso.Offset(symbol.Addr); ok && strings.HasSuffix(string(symbol.Name), "_clock_gettime") {
				return m.Start + offset, nil
			}
		}
	}
	return 0, errors.New("the inline hook needs a vDSO, and the process has none: use -hook uprobe")
}

// Enable starts sampling, or changes its settings. Without a server, the probes must be attached
// already: a thread that finds none goes idle until the next Enable.
func (c *Control) Enable(s Settings) error {
	if err := s.check(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	state := []assignment{
		{"clock", c.clock}, {"stack_top", c.stackTop}, {"seed", rand.Uint64()}, {"thinning", 0},
		{"attached", 1}, {"unreachable", 0}, {"ring_errno", 0}, {"confirmed", flag(s.Server == nil)},
	}
	if err := c.publish(slices.Concat(state, s.variables())...); err != nil {
		return err
	}
	return c.image.set(assignment{"wait_ended", 1}) // last, since the process may then exit at once
}

// renewWaitDeadline lets the children that the process forks in the next waitLease wait for their attach.
func (c *Control) renewWaitDeadline() {
	c.image.set(assignment{"wait_deadline", cputime.Monotonic() + uint64(waitLease)}) // fails if the process has gone
}

// publish ends with a new epoch, which makes every thread draw a new countdown.
func (c *Control) publish(assignments ...assignment) error {
	epoch, err := c.image.get("epoch")
	if err != nil {
		return err
	}
	return c.image.set(append(assignments, assignment{"epoch", epoch + epochStep})...)
}

// Disable stops sampling. The process gives up its ring when it next looks at it.
func (c *Control) Disable() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.publish(assignment{"interval", 0}, assignment{"token", 0}, assignment{"wait_deadline", 0}, assignment{"wait_ended", 1})
}

// Gone reports whether the process has exited or called exec.
func (c *Control) Gone() bool {
	_, err := c.image.get("state")
	return err != nil
}

// Drops returns the counts so far. Once the process has gone, it returns the last that it read.
func (c *Control) Drops() Drops {
	c.mu.Lock()
	defer c.mu.Unlock()
	if drops, err := c.readDrops(); err == nil {
		c.latest = drops
	}
	return c.latest
}

func (c *Control) readDrops() (d Drops, err error) {
	since := func(name string, earlier uint64) uint64 {
		count, failed := c.image.get(name)
		err = errors.Join(err, failed)
		return count - min(earlier, count)
	}
	d = Drops{
		Undelivered:      since("undelivered", c.earlier.Undelivered),
		UndeliveredBytes: since("undelivered_bytes", c.earlier.UndeliveredBytes),
		TableFull:        since("overflowed", c.earlier.TableFull),
		TableFullBytes:   since("overflowed_bytes", c.earlier.TableFullBytes),
	}
	return d, err
}

// Close gives up control. Without Disable, the library stops sampling once its server or probes are gone.
func (c *Control) Close() error { return c.image.file.Close() }
