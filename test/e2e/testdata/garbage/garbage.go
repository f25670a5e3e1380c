// Keeps 64 MiB of Go heap in storeSession, while renderPage only makes garbage. fillMapping writes to 32 MiB outside the heap.
package main

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"syscall"
)

var (
	sessions [][]byte
	page     []byte
)

//go:noinline
func renderPage() { page = bytes.Repeat([]byte("x"), 100000) }

//go:noinline
func storeSession() { sessions = append(sessions, bytes.Clone(page[:16<<10])) }

//go:noinline
func fillMapping() {
	mapping, err := syscall.Mmap(-1, 0, 32<<20, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		panic(err)
	}
	for offset := 2048; offset < len(mapping); offset += 4096 {
		mapping[offset] = 1
	}
}

func main() {
	stdin := bufio.NewReader(os.Stdin)
	fmt.Println("ready")
	stdin.ReadString('\n')
	for range 4096 {
		renderPage()
		storeSession()
	}
	fillMapping()
	fmt.Println("done")
	stdin.ReadString('\n')
}
