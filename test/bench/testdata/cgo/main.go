// Leaks C strings in rememberKey, from two callers on eight goroutines, beside C memory that is freed.
package main

// #include <stdlib.h>
import "C"

import (
	"fmt"
	"sync"
	"unsafe"
)

func rememberKey(id int) *C.char { return C.CString(fmt.Sprintf("key %0400d", id)) }

func render(id int) { C.free(unsafe.Pointer(C.CString(fmt.Sprintf("page %01000d", id)))) }

func serve(done *sync.WaitGroup) {
	defer done.Done()
	for id := 0; id < 20000; id++ {
		rememberKey(id)
		if render(id); id%2 == 0 {
			rememberKey(id / 2)
		}
	}
}

func main() {
	var done sync.WaitGroup
	for i := 0; i < 8; i++ {
		done.Add(1)
		go serve(&done)
	}
	done.Wait()
}
