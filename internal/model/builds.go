package model

import (
	"cmp"
	"maps"
	"path"
	"slices"
)

// MatchBuilds returns keys for the rows of two runs, under which a call is one row though its
// line, its folder or its program's name has changed. A matched row has the key that it has after.
func MatchBuilds(before, after []Row) (keyBefore, keyAfter func(*Row) Key) {
	left, renamed := [2]map[Key]bool{{}, {}}, [2]map[Key]Key{{}, {}}
	for side, rows := range [2][]Row{before, after} {
		for i := range rows {
			left[side][rows[i].Key()] = true
		}
	}
	// The second pass is for a function whose file has another name, or is known in one build alone.
	for _, function := range []func(Key) Key{
		func(k Key) Key { return Key{Function: k.Function, File: path.Base(k.File), Memory: k.Memory} },
		func(k Key) Key { return Key{Function: k.Function, Memory: k.Memory} },
	} {
		calls := map[Key][2][]Key{}
		for side := range left {
			for _, key := range slices.SortedFunc(maps.Keys(left[side]), Key.Compare) {
				both := calls[function(key)]
				both[side] = append(both[side], key)
				calls[function(key)] = both
			}
		}
		for _, both := range calls {
			if len(both[0]) == 0 || len(both[1]) == 0 {
				continue
			}
			matchLines(both[0], both[1], renamed)
			for side, keys := range both {
				for _, key := range keys {
					delete(left[side], key)
				}
			}
		}
	}
	keyOn := func(side int) func(*Row) Key {
		return func(row *Row) Key {
			key := row.Key()
			return cmp.Or(renamed[side][key], key)
		}
	}
	return keyOn(0), keyOn(1)
}

// matchLines pairs the calls of one function, which come in the order of their lines.
func matchLines(before, after []Key, renamed [2]map[Key]Key) {
	shift := after[0].Line - before[0].Line
	if !slices.EqualFunc(before, after, func(a, b Key) bool { return a.Line+shift == b.Line }) {
		// The function has not moved as a whole, so a line that both have is the same call.
		before = slices.DeleteFunc(slices.Clone(before), func(key Key) bool {
			i := slices.IndexFunc(after, func(other Key) bool { return other.Line == key.Line })
			if i >= 0 {
				renamed[0][key], after = after[i], slices.Concat(after[:i], after[i+1:])
			}
			return i >= 0
		})
	}
	switch {
	case len(before) == len(after):
		for i, key := range before {
			renamed[0][key] = after[i]
		}
	case len(before) > 0 && len(after) > 0:
		// Which became which is not known, so they are one row, without a line.
		whole := after[0]
		whole.Line = 0
		for side, keys := range [2][]Key{before, after} {
			for _, key := range keys {
				renamed[side][key] = whole
			}
		}
	}
}
