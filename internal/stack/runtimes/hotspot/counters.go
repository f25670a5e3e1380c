package hotspot

import "slices"

// A sample is named some time after it was taken, and by then a method that was on its stack may
// have been freed, and another put in its place. The JVM's counters tell when that cannot be.

// counter follows a number in the JVM that only grows.
type counter struct {
	addr, value uint64 // addr is 0 if the JVM has no such counter
	// moved is when it was last found changed, which is no earlier than it changed.
	moved uint64
	// past has its latest values, oldest first.
	past []reading
}

type reading struct{ time, value uint64 }

// before returns a value that the counter had reached at a time.
func (c *counter) before(time uint64) uint64 {
	for _, r := range slices.Backward(c.past) {
		if r.time <= time {
			return r.value
		}
	}
	return 0
}

func (c *counter) movedAfter(time uint64) bool { return c.addr == 0 || c.moved > time }

// observe reads the counters, or finds that the process has ended.
func (v *vm) observe() {
	v.observed, v.ended = v.now(), false
	for _, c := range [...]*counter{&v.unloads, &v.compiles} {
		if c.addr == 0 {
			continue
		}
		value := v.read(c.addr, 4) // the low half, of those that have 64 bits
		if value == nil {
			v.ended = true
		} else if value.u32(0) != c.value {
			const maxPast = 256
			c.value, c.moved = value.u32(0), v.now()
			c.past = append(c.past[max(len(c.past)-maxPast, 0):], reading{c.moved, c.value})
		}
	}
}

// findCounters looks among those that jstat reads, at start. -XX:-UsePerfData leaves none.
func (v *vm) findCounters(start uint64) {
	// The layout is that of hsperfdata files, version 2.
	const (
		usedAt, firstAt, prologueBytes = 8, 24, 32
		lengthAt, nameAt, dataAt       = 0, 4, 16
	)
	data := v.read(start, v.read(start, prologueBytes).u32(usedAt))
	for at := data.u32(firstAt); data.u32(at+lengthAt) >= dataAt; at += data.u32(at + lengthAt) {
		entry := data.from(at)
		addr := start + at + entry.u32(dataAt)
		switch name := entry.from(entry.u32(nameAt)); name[:min(len(name), 32)].text(0) {
		case "java.cls.unloadedClasses":
			v.unloads.addr = addr
		case "sun.ci.totalCompiles":
			v.compiles.addr = addr
		}
	}
}
