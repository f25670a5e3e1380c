// Package flagvalue parses sizes, times and choices as people type them. An error says what is allowed.
package flagvalue

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/allocprof/allocprof/internal/base/human"
)

// parsed is a flag.Value made of two functions.
type parsed[T any] struct {
	value  *T
	parse  func(string) (T, error)
	format func(T) string
}

func (p parsed[T]) Set(text string) (err error) {
	*p.value, err = p.parse(strings.TrimSpace(text))
	return err
}

func (p parsed[T]) String() string {
	if p.value == nil {
		return ""
	}
	return p.format(*p.value)
}

// Size takes from 1 byte to 1 GiB. Every unit is a power of 1,024.
func Size(value *uint64) flag.Value {
	return parsed[uint64]{value, parseSize, func(n uint64) string { return human.Bytes(float64(n)) }}
}

func parseBytes(text string) (int64, error) {
	if strings.HasSuffix(strings.ToLower(text), "i") { // as Kubernetes writes sizes
		text += "B"
	}
	return units.RAMInBytes(text)
}

func parseSize(text string) (uint64, error) {
	n, err := parseBytes(text)
	if err != nil || n < 1 || n > 1<<30 {
		return 0, errors.New("give a size from 1 byte to 1 GiB, such as 4096, 64k or 1MiB")
	}
	return uint64(n), nil
}

// Duration takes a time above zero. A bare number is seconds.
func Duration(value *time.Duration) flag.Value {
	return parsed[time.Duration]{value, parseDuration, func(d time.Duration) string {
		if d == 0 {
			return ""
		}
		return d.String()
	}}
}

func parseDuration(text string) (time.Duration, error) {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := time.ParseDuration(daysAsHours(strings.NewReplacer("min", "m", "sec", "s").Replace(text)))
	switch {
	case err != nil:
		return 0, errors.New("give a time in ms, s, m, h or d, such as 30s, 1h30m or 7d")
	case d <= 0:
		return 0, errors.New("give a time above zero, such as 30s, 5m or 1h")
	}
	return d, nil
}

// daysAsHours rewrites a leading count of days, a unit that time.ParseDuration lacks.
func daysAsHours(text string) string {
	digits, rest, hasDays := strings.Cut(text, "d")
	days, err := strconv.ParseFloat(digits, 64)
	if !hasDays || err != nil {
		return text
	}
	return strconv.FormatFloat(24*days, 'f', -1, 64) + "h" + rest
}

// CPUShare takes a percentage of a core, and stores it as a share of 1. No limit is 0.
func CPUShare(value *float64) flag.Value {
	return parsed[float64]{value, parseCPUShare, func(float64) string { return "" }}
}

func parseCPUShare(text string) (float64, error) {
	if text == "0" || text == "none" {
		return 0, nil
	}
	digits, hasSign := strings.CutSuffix(text, "%")
	percent, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	if !hasSign || err != nil || math.IsNaN(percent) || percent != 0 && percent < 0.1 || percent > 100 {
		return 0, errors.New("give a share of a core from 0.1% to 100%, with its sign, such as 2%; or 0 or none for no limit")
	}
	return percent / 100, nil
}

// Choice takes one of a few words.
func Choice[T ~string](value *T, choices ...T) flag.Value {
	parse := func(text string) (T, error) {
		if choice := T(strings.ToLower(text)); slices.Contains(choices, choice) {
			return choice, nil
		}
		return "", fmt.Errorf("give one of %s", strings.Trim(fmt.Sprint(choices), "[]"))
	}
	return parsed[T]{value, parse, func(v T) string { return string(v) }}
}

// Count takes a whole number from least up.
func Count(value *int, least int) flag.Value {
	const most = 1_000_000_000
	parse := func(text string) (int, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("give a whole number from %d to %d", least, most)
		}
		return n, nil
	}
	return parsed[int]{value, parse, strconv.Itoa}
}
