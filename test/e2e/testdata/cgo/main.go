// Allocates in C from several places, and prints for each what runtime.Callers says of it.
package main

// #include <stddef.h>
// void keep(size_t size);
// void call_back(int depth);
// void call_back_on_thread(void);
import "C"

import (
	"fmt"
	"os"
	"runtime"
	"strings"
)

var sink bool
var size C.size_t = 1 << 20

// note prints its callers, and returns a size that no other block has.
//
//go:noinline
func note(place string) C.size_t {
	var callers []string
	pcs := make([]uintptr, 512)
	for frames, more := runtime.CallersFrames(pcs[:runtime.Callers(2, pcs)]), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		callers = append(callers, fmt.Sprintf("%s@%s:%d", frame.Function, frame.File, frame.Line))
	}
	size += 4096
	fmt.Println("callers", place, size, strings.Join(callers, " "))
	return size
}

type shelf[T any] struct{ items []T }

//go:noinline
func (s *shelf[T]) stock(place string) { C.keep(note(place)) }

func inlined(place string) { new(shelf[int]).stock(place) }

//go:noinline
func descend(depth int, done chan<- bool) {
	var frame [256]bool
	if frame[depth%256] = true; depth > 0 {
		descend(depth-1, done)
		sink = frame[size%256]
		return
	}
	inlined("deep")
	done <- true
}

//export calledBack
func calledBack(depth C.int) {
	if depth > 0 {
		C.call_back(depth - 1)
	} else if depth == 0 {
		inlined("callback")
	} else {
		inlined("thread")
	}
}

var kept []byte

//go:noinline
func touch() {
	kept = make([]byte, 32<<20)
	for i := 0; i < len(kept); i += 4096 {
		kept[i] = 1
	}
}

// grow has the runtime copy megabytes of its stack, from the thread's own.
//
//go:noinline
func grow(depth int) {
	var frame [32 << 10]bool
	if frame[depth] = true; depth > 0 {
		grow(depth - 1)
	}
	sink = frame[size%256]
}

func main() {
	fmt.Println("ready")
	os.Stdin.Read(make([]byte, 1))
	inlined("main")
	done := make(chan bool)
	go descend(200, done)
	<-done
	C.call_back(1)
	C.call_back_on_thread()
	touch()
	grow(200)
	fmt.Println("done")
	os.Stdin.Read(make([]byte, 1))
}
