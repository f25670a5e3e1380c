// Package console shares the terminal between log messages, the status line and the live view.
package console

import (
	"fmt"
	"os"
	"sync"
)

// Console is where messages go: standard error, below which a status line may stand, or the live view.
type Console struct {
	mu     sync.Mutex
	status bool
	view   chan string
	// held is what the live view showed, to be printed once the screen is back.
	held []string
}

const eraseLine = "\r\x1b[K"

func (c *Console) print(message string) {
	const maxHeld = 100
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.view != nil {
		c.held = append(c.held[max(len(c.held)-maxHeld+1, 0):], message)
		select {
		case c.view <- message:
		default:
		}
		return
	}
	if c.status {
		fmt.Fprint(os.Stderr, eraseLine)
	}
	fmt.Fprintln(os.Stderr, "allocprof:", message)
}

// setStatus replaces the status line; "" removes it.
func (c *Console) setStatus(line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.status = line != ""
	fmt.Fprint(os.Stderr, eraseLine, line)
}

// divert sends messages to a channel until restore is called.
func (c *Console) divert() (messages <-chan string, restore func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.view = make(chan string, 16)
	return c.view, func() {
		c.mu.Lock()
		held := c.held
		c.view, c.held = nil, nil
		c.mu.Unlock()
		for _, message := range held {
			c.print(message)
		}
	}
}
