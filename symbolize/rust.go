package symbolize

import (
	"regexp"
	"strconv"
	"strings"
)

// emptyGenerics tidies what the demangler leaves of the generic arguments that it was told to drop.
// Only in Rust: an empty list is a real part of a C++ name.
var emptyGenerics = strings.NewReplacer("::<>", "", "<>", "", "<, ", "<")

var (
	legacyRust    = regexp.MustCompile(`^_ZN.*17h[0-9a-f]{16}E$`)
	leadingLength = regexp.MustCompile(`^[0-9]+`)
)

// withUnderscoresKept doubles the first underscore of each part of a symbol in Rust's legacy
// scheme. The demangler drops one, which is right only before an escape such as "$LT$".
func withUnderscoresKept(symbol string) string {
	if !strings.HasPrefix(symbol, "_ZN") || !legacyRust.MatchString(symbol) {
		return symbol
	}
	var kept strings.Builder
	for rest := symbol[len("_ZN"):]; rest != "E"; {
		digits := leadingLength.FindString(rest)
		length, err := strconv.Atoi(digits)
		if rest = rest[len(digits):]; err != nil || length >= len(rest) {
			return symbol
		}
		part := rest[:length]
		if strings.HasPrefix(part, "_") && !strings.HasPrefix(part, "_$") {
			part = "_" + part
		}
		kept.WriteString(strconv.Itoa(len(part)) + part)
		rest = rest[length:]
	}
	return "_ZN" + kept.String() + "E"
}
