package flagvalue

import (
	"errors"
	"math"
	"strconv"
	"strings"

	"github.com/allocprof/allocprof/internal/base/human"
)

// Growth is a limit on an increase: a share of the earlier value, or a number of bytes.
type Growth struct{ Share, Bytes float64 }

// ParseGrowth takes a percentage or a size. A bare number other than 0 could be either, and is refused.
func ParseGrowth(text string) (Growth, error) {
	text = strings.TrimPrefix(strings.TrimSpace(text), "+")
	if digits, isShare := strings.CutSuffix(text, "%"); isShare {
		if percent, err := strconv.ParseFloat(strings.TrimSpace(digits), 64); err == nil && percent >= 0 && !math.IsInf(percent, 0) {
			return Growth{Share: percent / 100}, nil
		}
	} else if n, err := parseBytes(text); err == nil && n >= 0 && (text == "0" || strings.TrimRight(text, "0123456789. ") == text) {
		return Growth{Bytes: float64(n)}, nil
	}
	return Growth{}, errors.New("give a percentage or a size with its unit, such as 20% or 50MiB")
}

func (g Growth) String() string {
	if g.Share > 0 {
		return strconv.FormatFloat(100*g.Share, 'f', -1, 32) + "%"
	}
	return human.Bytes(g.Bytes)
}
