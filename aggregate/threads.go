package aggregate

import "strings"

// OtherThreads is the Thread of samples whose thread has no room, under its own name or its pool's.
const OtherThreads = "[other threads]"

const (
	// maxThreads limits the names in a process. As many pools may follow.
	maxThreads = 64
	// threadsShare is the part of the table of sites that may fill before a new one is its pool's.
	threadsShare = 0.5
)

// ThreadPool gives the name that the numbered workers of one pool share: "worker-*" for
// "worker-12". A name without a number is its own pool.
func ThreadPool(thread string) string {
	const digits = "0123456789"
	last := strings.LastIndexAny(thread, digits)
	if last < 0 || strings.Contains(thread, "*") {
		return thread
	}
	return strings.TrimRight(thread[:last], digits) + "*" + thread[last+1:]
}

// siteKey finds a site in its process.
type siteKey struct {
	stack  *stack
	thread string
}

func (s *site) key() siteKey { return siteKey{s.stack, s.thread} }

// threadFor returns the name under which a thread gets a new site: its own, or else its pool's.
func (p *Process) threadFor(thread string) string {
	if thread == "" {
		return ""
	}
	if float64(p.heap.sites) < threadsShare*float64(p.heap.options.MaxSites) && p.admit(thread, maxThreads) {
		return thread
	}
	if pool := ThreadPool(thread); p.admit(pool, 2*maxThreads) {
		return pool
	}
	return OtherThreads
}

func (p *Process) admit(thread string, limit int) bool {
	if !p.threads[thread] && len(p.threads) < limit {
		if p.threads == nil {
			p.threads = map[string]bool{}
		}
		p.threads[thread] = true
	}
	return p.threads[thread]
}
