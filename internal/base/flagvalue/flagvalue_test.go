package flagvalue

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/loader"
)

func expect[T comparable](t *testing.T, newValue func(*T) flag.Value, good map[string]T, bad map[string]string) {
	t.Helper()
	var got T
	for text, want := range good {
		if err := newValue(&got).Set(text); err != nil || got != want {
			t.Errorf("%q is %v (%v), want %v", text, got, err, want)
		}
	}
	for text, want := range bad {
		if err := newValue(&got).Set(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want an error with %q", text, err, want)
		}
	}
}

func TestSize(t *testing.T) {
	expect(t, Size,
		map[string]uint64{"4096": 4096, "4k": 4096, " 4 KiB ": 4096, "4K": 4096, "4Ki": 4096, "2mi": 2 << 20, "1MB": 1 << 20, "0.5m": 512 << 10, "1": 1, "1g": loader.MaxInterval},
		map[string]string{"0": "1 byte", fmt.Sprint(loader.MaxInterval + 1): "1 GiB", "2GiB": "1 GiB", "-4k": "1 byte", "4i": "such as"})
}

func TestDuration(t *testing.T) {
	expect(t, Duration,
		map[string]time.Duration{"30": 30 * time.Second, "1.5s": 1500 * time.Millisecond, "2 min": 2 * time.Minute, "1h30m": 90 * time.Minute,
			"1d": 24 * time.Hour, "0.5D": 12 * time.Hour, "2d 3h": 51 * time.Hour},
		map[string]string{"0": "above zero", "0d": "above zero", "-1d": "above zero", "1w": "in ms, s, m, h or d", "soon": "such as", "infd": "such as", "999999d": "such as"})
}

func TestCPUShare(t *testing.T) {
	expect(t, CPUShare,
		map[string]float64{"2%": 0.02, "0.5 %": 0.005, "none": 0, "0": 0, "0%": 0},
		map[string]string{"0.02": "with its sign", "NaN%": "such as", "0.01%": "0 or none for no limit"})
}
