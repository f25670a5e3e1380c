// Package labels says which service a process belongs to, from its cgroup and the kubelet's folders.
package labels

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"

	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// MaxComm is the length to which the kernel cuts a process's name.
const MaxComm = 15

// Identity names a process. Comm, Executable and Cgroup are untrusted bytes, for matching; Labels
// are printable and bounded, for showing.
type Identity struct {
	Comm, Executable, Cgroup string
	// Labels always has service_name, and the others where they are known.
	Labels map[string]string
}

// Reader reads identities. It is safe for concurrent use.
type Reader struct {
	// namespaceRoot is where our cgroup namespace begins, in the host's hierarchy.
	namespaceRoot string
	pods          *listing
	containers    *listing

	mu      sync.Mutex
	err     error // not yet taken
	lastErr string
}

// NewReader returns a Reader that looks for the host's var/log and sys/fs/cgroup under hostRoot.
func NewReader(hostRoot string) *Reader {
	under := func(folder string) string { return filepath.Join(cmp.Or(hostRoot, "/"), folder) }
	r := &Reader{}
	r.pods = &listing{folder: under("var/log/pods"), parse: parsePodFolder, report: r.report}
	r.containers = &listing{folder: under("var/log/containers"), parse: parseContainerLog, report: r.report}
	initCgroups, err := os.ReadFile("/proc/1/cgroup")
	r.report(err)
	r.namespaceRoot = findNamespaceRoot(os.DirFS(under("sys/fs/cgroup")), string(initCgroups), os.Getpid())
	if r.namespaceRoot == "" && namespaceDepth(string(initCgroups)) > 0 {
		r.report(fmt.Errorf("our cgroup is not under %s: mount the host's there, or give -host-root", under("sys/fs/cgroup")))
	}
	return r
}

// TakeError returns a failure since the last call that may leave labels missing, or cgroup rules
// unmatched. One that repeats the one before is not given again.
func (r *Reader) TakeError() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.err
	r.err = nil
	return err
}

// report leaves out what is normal: a process exits, and a host need not have a kubelet.
func (r *Reader) report(err error) {
	if err == nil || errors.Is(err, proc.ErrGone) || errors.Is(err, fs.ErrNotExist) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err == nil && err.Error() != r.lastErr {
		r.err, r.lastErr = err, err.Error()
	}
}

// Read returns what is known of a process now. Executable is empty if it is exiting.
func (r *Reader) Read(p *proc.Process) Identity {
	cgroups, err := p.ReadFile("cgroup")
	r.report(err)
	return r.identify(p.Comm(), p.Executable(), string(cgroups))
}

// Changed reports, at a fifth of the cost of Read, whether a process may have moved to another cgroup
// or got other labels since that gave known.
func (r *Reader) Changed(p *proc.Process, known Identity) bool {
	cgroups, _ := p.Cgroups() // a failure reads as a change, and Read then reports it
	now := r.identify(known.Comm, known.Executable, cgroups)
	return now.Cgroup != known.Cgroup || !maps.Equal(now.Labels, known.Labels)
}

func (r *Reader) identify(comm, executable, cgroups string) Identity {
	cgroup := path.Join("/", r.namespaceRoot, chooseCgroup(cgroups))
	place := parseCgroup(cgroup)
	owner := r.workloadAt(place)
	service := cmp.Or(serviceOf(place.unit), programName(comm, executable), "unknown")
	if owner.namespace != "" {
		// Unlike the pod's name, the container's is the same for every replica and release.
		service = owner.namespace + "/" + cmp.Or(owner.container, service)
	}
	labels := map[string]string{
		"executable": executable, "systemd_unit": place.unit, "container_id": place.container,
		"namespace": owner.namespace, "pod": owner.pod, "service_name": service,
	}
	maps.DeleteFunc(labels, func(_, value string) bool { return value == "" })
	for name, value := range labels {
		labels[name] = labelset.Value(value)
	}
	return Identity{Comm: comm, Executable: executable, Cgroup: cgroup, Labels: labels}
}

// programName prefers comm, which names a script rather than its interpreter, unless it was cut.
func programName(comm, executable string) string {
	if name := path.Base(executable); len(comm) == MaxComm && strings.HasPrefix(name, comm) {
		return name
	}
	return comm
}
