package lru

import "testing"

func TestEvictsByBytesAndRecency(t *testing.T) {
	const limit = 3 * (100 + entryBytes)
	c := New[string, int](limit)
	for i, key := range []string{"a", "b", "c", "c"} {
		c.Put(key, i, 100)
	}
	c.Get("a")
	c.Put("d", 4, 100)
	for key, want := range map[string]int{"a": 0, "b": -1, "c": 3, "d": 4} {
		if got, ok := c.Get(key); ok != (want >= 0) || ok && got != want {
			t.Errorf("%s: got %d, %v, want %d", key, got, ok, want)
		}
	}
	if c.Used() != limit {
		t.Errorf("used %d, want %d", c.Used(), limit)
	}
	if c.Put("huge", 5, limit); c.Used() > limit {
		t.Errorf("used %d of %d", c.Used(), limit)
	}
}
