// Package human writes figures and untrusted names for people to read.
package human

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
)

// Bytes gives a size in binary units, such as "1.5 MiB" or "-20 KiB".
func Bytes(n float64) string {
	size := humanize.IBytes(uint64(min(math.Round(math.Abs(n)), 1<<63)))
	if n <= -0.5 {
		return "-" + size
	}
	return size
}

// Count gives a rounded number with thousands separators.
func Count(n float64) string { return humanize.Comma(int64(math.Round(n))) }

// Percent gives a share of 1 as a percentage.
func Percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }

// Text makes a name from a target safe for a terminal or a label: the result is valid UTF-8,
// and control and formatting characters are spelled out as Go escapes.
func Text(name string) string {
	if utf8.ValidString(name) && !strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return name
	}
	var safe strings.Builder
	for _, r := range name {
		if unicode.IsPrint(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return safe.String()
}
