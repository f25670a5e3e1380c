package proc

import (
	"errors"
	"os"
)

// OwnCodeBias returns what to add to an address in this process's code at addr for its file offset.
func OwnCodeBias(addr uint64) (uint64, error) {
	self, err := Open(os.Getpid())
	if err != nil {
		return 0, err
	}
	defer self.Close()
	mappings, err := self.Maps()
	for _, m := range mappings {
		if m.Start <= addr && addr < m.End {
			return m.Offset - m.Start, nil
		}
	}
	return 0, errors.Join(errors.New("find allocprof's own code"), err)
}
