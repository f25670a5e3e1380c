package symbolize

import (
	"context"

	"github.com/allocprof/allocprof/internal/binary/datatype"
)

// Types indexes a file's variables and types, which takes a pass over all its debug information.
// It returns nil if there is none. The result is for allocprof's own packages, and is no stable API.
func (s *Symbolizer) Types(ctx context.Context, key string) (catalog datatype.Catalog) {
	m := moduleOf(s.source(key))
	if m == nil {
		return nil
	}
	m.version()
	m.awaitDownloads(ctx)
	m.version()
	m.locked(func() {
		if len(m.dwarfs) > 0 {
			catalog = m.dwarfs[0].Catalog(ctx, m.locked)
		}
	})
	return catalog
}
