// Package lru is a cache that is bounded by the bytes of its values rather than by their number.
package lru

import (
	"container/list"
	"sync"
)

// entryBytes is what the map and the list spend on one entry.
const entryBytes = 160

// Cache forgets the least recently used values once it is over its limit. It is safe for concurrent use.
type Cache[K comparable, V any] struct {
	mu          sync.Mutex
	used, limit int64
	entries     map[K]*list.Element
	order       list.List
}

type entry[K comparable, V any] struct {
	key   K
	value V
	bytes int64
}

// New returns a cache that holds up to limit bytes.
func New[K comparable, V any](limit int64) *Cache[K, V] {
	return &Cache[K, V]{limit: limit, entries: map[K]*list.Element{}}
}

// Get returns the value under key.
func (c *Cache[K, V]) Get(key K) (value V, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	element, ok := c.entries[key]
	if !ok {
		return value, false
	}
	c.order.MoveToFront(element)
	return element.Value.(*entry[K, V]).value, true
}

// Put keeps a value that refers to the given number of bytes.
func (c *Cache[K, V]) Put(key K, value V, bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if old, ok := c.entries[key]; ok {
		c.remove(old)
	}
	added := &entry[K, V]{key, value, int64(bytes) + entryBytes}
	c.entries[key] = c.order.PushFront(added)
	for c.used += added.bytes; c.used > c.limit; {
		c.remove(c.order.Back())
	}
}

func (c *Cache[K, V]) remove(element *list.Element) {
	removed := c.order.Remove(element).(*entry[K, V])
	delete(c.entries, removed.key)
	c.used -= removed.bytes
}

// Used returns the bytes held.
func (c *Cache[K, V]) Used() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.used
}
