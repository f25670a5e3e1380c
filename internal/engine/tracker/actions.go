package tracker

import (
	"time"

	"github.com/allocprof/allocprof/internal/hook"
)

// Action is something for the engine to do to a process.
type Action interface{ isAction() }

type (
	// Identify asks for the process's names, and for Identified.
	Identify struct{}
	// Choose asks for its files to be read and a hook to be picked, and for Chosen.
	Choose struct{}
	// Attach asks for an Update of its attachment, or of a new one of the chosen hook, and for Updated.
	Attach struct{ hook.Settings }
	// Limit passes a new allowance to its attachment.
	Limit struct{ Allowance time.Duration }
	// Detach asks for the end of its attachment, if it has one, and for Detached with this very action.
	Detach struct {
		// Remove names a hook to take out of its code as well.
		Remove string
		// OverBudget is set at the end of a window, and after a cut-off.
		OverBudget bool
	}
	// ForgetBlocks says that frees go unseen from here, so no block may stay live.
	ForgetBlocks struct{}
	// CountGap says that it ran for so long before its hook was live.
	CountGap struct{ Length time.Duration }
	// Release is its last action: it is gone, and no work on it is left.
	Release struct{}
)

func (Identify) isAction()     {}
func (Choose) isAction()       {}
func (Attach) isAction()       {}
func (Limit) isAction()        {}
func (Detach) isAction()       {}
func (ForgetBlocks) isAction() {}
func (CountGap) isAction()     {}
func (Release) isAction()      {}
