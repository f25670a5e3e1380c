package codemap

import (
	"os"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/process/proc"
)

func TestAnonymousMemoryInPlaceOfText(t *testing.T) {
	plugin := buildPlugin(t, "moved")
	for steps, copied := range map[string]bool{
		"replace copy":            true,
		"replace":                 true, // the copy is still to come
		"replace generate":        false,
		"unload replace":          false,
		"unload replace generate": false,
	} {
		t.Run(steps, func(t *testing.T) {
			t.Parallel()
			h, files := startHost(t, plugin, strings.Fields(steps)...), newFiles(t)
			watched := h.space(t, files)
			before := h.frame(watched)
			for _, step := range strings.Fields(steps) {
				h.Advance(step)
			}
			page := uint64(os.Getpagesize())
			event := proc.Mapping{Start: h.pc &^ (page - 1), End: h.pc&^(page-1) + page, Exec: true, Path: "//anon"}
			if object := watched.Map(event); (object != nil) != copied {
				t.Errorf("Map returned %v", object)
			}
			for when, space := range map[string]*Space{"before": watched, "after": h.space(t, files)} {
				table, _, _ := space.Code(h.pc)
				frame := h.frame(space)
				if space.find(h.pc).Copied != copied || (table != nil) != copied || (frame == before) != copied || (nameOf(files, frame) == "moved") != copied {
					t.Errorf("attached %s the move: got %+v, named %q", when, space.find(h.pc), nameOf(files, frame))
				}
			}
		})
	}
}
