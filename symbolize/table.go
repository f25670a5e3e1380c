package symbolize

// table is names that the caller knows already.
type table struct {
	current uint64
	lookup  func(offset uint64) []Line
}

// AddTable makes names known that come from no file, such as an interpreter's. lookup may be called
// from any goroutine, and its answer for an offset must not change.
func (s *Symbolizer) AddTable(key string, lookup func(offset uint64) []Line) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sources[key] == nil {
		s.sources[key] = &table{s.versions.Add(1), lookup}
	}
}

func (t *table) version() uint64              { return t.current }
func (t *table) resolve(offset uint64) []Line { return t.lookup(offset) }
func (t *table) problem() *Problem            { return nil }
func (t *table) close()                       {}
