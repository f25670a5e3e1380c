package allocator

import (
	"bytes"
	"maps"
	"slices"
	"strings"
)

const (
	tokenPrefix = "__alloc_token_"
	// maxClues and maxPrefixes bound the search of one file.
	maxClues    = 256
	maxPrefixes = 8
)

// withPrefixes parses a list from the table, and gives it each prefix in turn.
func withPrefixes(list string, prefixes ...string) (functions []Function) {
	declared, err := ParseFunctions(list)
	if err != nil {
		panic(err)
	}
	for _, prefix := range prefixes {
		for _, function := range declared {
			function.Name = prefix + function.Name
			functions = append(functions, function)
		}
	}
	return functions
}

// CutToken splits "__alloc_token_1_malloc" before "malloc". Other names have no token.
func CutToken(name string) (token, rest string) {
	numbered, isTokened := strings.CutPrefix(name, tokenPrefix)
	id, rest, _ := strings.Cut(numbered, "_")
	if !isTokened || id == "" || strings.Trim(id, "0123456789") != "" {
		return "", name
	}
	return tokenPrefix + id + "_", rest
}

func isClue(name []byte) bool {
	return bytes.HasSuffix(name, []byte("allocx")) || bytes.HasPrefix(name, []byte(tokenPrefix))
}

// newPrefixes returns those that the table lacks. PREFIXmalloc and PREFIXfree alone prove nothing,
// as such pairs take all kinds of arguments; it takes two names that only jemalloc has.
func newPrefixes(clues map[string]bool) (jemallocs, tokens []string) {
	for _, name := range slices.Sorted(maps.Keys(clues)) {
		if _, isKnown := Lookup(name); isKnown || len(jemallocs)+len(tokens) == maxPrefixes {
			continue
		}
		if token, _ := CutToken(name); token != "" && !slices.Contains(tokens, token) {
			tokens = append(tokens, token)
		}
		if prefix, ok := strings.CutSuffix(name, "mallocx"); ok && (clues[prefix+"dallocx"] || clues[prefix+"sdallocx"]) {
			jemallocs = append(jemallocs, prefix)
		}
	}
	return jemallocs, tokens
}
