package symbolize

import (
	"regexp"
	"strings"

	"github.com/ianlancetaylor/demangle"
)

const (
	// A name longer than shortNameBytes loses its template arguments.
	shortNameBytes = 120
	maxNameBytes   = 512
	// The demangler stops printing at 2 to this power, which must exceed maxNameBytes.
	demangledBits = 10
)

// cloneSuffix matches what compilers append to the copies and pieces of a function, and to statics.
var cloneSuffix = regexp.MustCompile(
	`(\.(cold|isra|part|constprop|clone|lto_priv|localalias|llvm|__uniq|__part|specialized|[0-9]+))+$`)

func unversioned(name string) string {
	name, _, _ = strings.Cut(name, "@")
	return name
}

func isMangled(name string) bool {
	return strings.HasPrefix(name, "_Z") || strings.HasPrefix(name, "_R")
}

// readable gives the name that a programmer knows a symbol by.
func readable(symbol string) string {
	if suffix := cloneSuffix.FindStringIndex(symbol); suffix != nil && suffix[0] > 0 {
		symbol = symbol[:suffix[0]]
	}
	name := demangled(symbol)
	if len(name) > shortNameBytes {
		name = demangled(symbol, demangle.NoTemplateParams)
		if strings.HasPrefix(symbol, "_R") {
			name = emptyGenerics.Replace(name)
		}
	}
	return bounded(name)
}

// qualified joins a function's scopes and its own name, as debug information gives them.
func qualified(parts []string) string {
	name := strings.Join(parts, "::")
	if len(name) > shortNameBytes {
		short := make([]string, len(parts))
		for i, part := range parts {
			short[i] = withoutTemplateArguments(part)
		}
		name = strings.Join(short, "::")
	}
	return bounded(name)
}

func withoutTemplateArguments(name string) string {
	// gcc and clang separate the arguments from an operator that ends in "<" by a space.
	opening := "<"
	if strings.HasPrefix(name, "operator<") {
		opening = " <"
	}
	if before, _, _ := strings.Cut(name, opening); before != "" {
		return before
	}
	return name
}

func demangled(symbol string, options ...demangle.Option) (name string) {
	defer func() {
		if recover() != nil {
			name = symbol
		}
	}()
	name, err := demangle.ToString(withUnderscoresKept(symbol), append(options,
		demangle.NoParams, demangle.NoEnclosingParams, demangle.NoABITags, demangle.MaxLength(demangledBits))...)
	if err != nil {
		return symbol
	}
	return name
}

func bounded(name string) string {
	const ellipsis = "..."
	if len(name) <= maxNameBytes {
		return name
	}
	return strings.ToValidUTF8(name[:maxNameBytes-len(ellipsis)], "") + ellipsis
}
