package sigstate

import (
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The Go runtime installs its handlers and unblocks signals before any package is initialized. It
// saves the previous values in runtime.fwdSig and runtime.initSigmask, which have no API, cannot be
// named by go:linkname, and have no symbols in a stripped binary. This file finds each as the first
// global variable in the machine code of a runtime function, and only reads it.

const (
	handlersFunction, maskFunction = "runtime.sigfwdgo", "runtime.newm"
	// prologueBytes is how much of each function is decoded.
	prologueBytes = 256
)

// readRuntimeState returns the state that the Go runtime saved when the process started.
func readRuntimeState() (State, error) {
	var handlers [maxSignal + 1]uint64
	var state State
	err := errors.Join(readFirstGlobal(handlersFunction, &handlers), readFirstGlobal(maskFunction, &state.Blocked))
	if err != nil {
		return State{}, err
	}
	uncatchable := Set(1<<(unix.SIGKILL-1) | 1<<(unix.SIGSTOP-1))
	if handlers[0]|handlers[unix.SIGKILL]|handlers[unix.SIGSTOP] != 0 || state.Blocked&uncatchable != 0 {
		return State{}, errors.New("the runtime's variables hold impossible values")
	}
	for signal := 1; signal <= maxSignal; signal++ {
		if handlers[signal] == ignoreHandler {
			state.Ignored |= 1 << (signal - 1)
		}
	}
	return state, nil
}

// readFirstGlobal reads into value the first global variable that a runtime function refers to.
func readFirstGlobal(function string, value any) error {
	entry, found := findRuntimeFunction(function)
	if !found {
		return fmt.Errorf("function %s is missing", function)
	}
	address, found := findFirstGlobal(viewMemory(entry, prologueBytes), entry)
	if !found {
		return fmt.Errorf("function %s refers to no global variable", function)
	}
	if _, err := binary.Decode(viewMemory(address, binary.Size(value)), binary.NativeEndian, value); err != nil {
		return fmt.Errorf("read the global variable of %s: %w", function, err)
	}
	return nil
}

// findRuntimeFunction searches the text from runtime.Gosched on, which the linker places before both functions.
func findRuntimeFunction(name string) (entry uintptr, found bool) {
	const functionAlignment, maxDistance = 16, 1 << 20
	start := reflect.ValueOf(runtime.Gosched).Pointer()
	for pc := start; pc < start+maxDistance; pc += functionAlignment {
		function := runtime.FuncForPC(pc)
		if function != nil && function.Entry() == pc && function.Name() == name {
			return pc, true
		}
	}
	return 0, false
}

// viewMemory returns size bytes of this executable's text or data, which the collector never moves.
//
//go:nocheckptr
func viewMemory(address uintptr, size int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}
