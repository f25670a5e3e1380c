package inline

import (
	"errors"
	"os"
	"slices"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// SetRecipe is as for hook.RecipeRunner.
func (h *Hook) SetRecipe(t hook.Target) error {
	library, ok := libraryOf(t)
	if !ok {
		return nil
	}
	mem, err := openMemory(t.Process)
	if err == nil {
		defer mem.file.Close()
		var i *image
		if i, err = openImage(mem, library.Object.File, library.Region.Mapping); err == nil {
			err = i.setRecipe(t.Recipe)
		}
	}
	if errors.Is(err, proc.ErrGone) || errors.Is(err, os.ErrNotExist) || err != nil && t.Process.IsExiting() {
		return nil
	}
	return err
}

// setRecipe may race with a sample. That one's frames are then lost, but no recipe can do harm.
func (i *image) setRecipe(program []byte) error {
	capacity := i.symbols["recipe"].size
	const end = "\x00"
	return i.write(i.address("recipe"), slices.Concat(program, []byte(end))[:min(uint64(len(program)+len(end)), capacity)])
}
