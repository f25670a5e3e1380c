package typegraph

import (
	"regexp"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/datatype"
)

// A type whose name is longer loses its template arguments, and then its end.
const maxNameBytes = 100

var (
	// inlineNamespace is what libstdc++ and libc++ put in their names to tell versions apart.
	inlineNamespace = regexp.MustCompile(`\bstd::__(cxx11|1|ndk1)::`)
	rustModules     = regexp.MustCompile(`\b(alloc|core|std|hashbrown)::([a-z][a-z0-9_]*::)+([A-Z])`)
	libraries       = []string{"std::", "__gnu_cxx::", "alloc::", "core::", "hashbrown::", "("}
	// defaultArguments are the templates and types that nobody writes out.
	defaultArguments = []string{
		"std::allocator", "std::pmr::polymorphic_allocator", "std::char_traits", "std::default_delete", "std::less", "std::hash", "std::equal_to",
		"Global", "RandomState",
	}
	// countedBlocks hold their first argument after its reference counts, and are named after it.
	countedBlocks = []string{"std::_Sp_counted_ptr_inplace", "std::__shared_ptr_emplace", "ArcInner", "RcInner", "RcBox"}
	plainNames    = strings.NewReplacer("std::basic_string<char>", "std::string", "(anonymous namespace)::", "",
		"long long unsigned int", "unsigned long long", "long long int", "long long",
		"long unsigned int", "unsigned long", "long int", "long", "short unsigned int", "unsigned short", "short int", "short")
)

func isLibrary(name string) bool {
	return !strings.HasPrefix(name, "(anonymous") && slices.ContainsFunc(libraries, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// templateOf gives "std::vector" for any vector, and nothing for a type inside one.
func templateOf(name string) string {
	parts := datatype.Split(name, "::")
	last := len(parts) - 1
	parts[last], _, _ = strings.Cut(parts[last], "<")
	return inlineNamespace.ReplaceAllString(strings.Join(parts, "::"), "std::")
}

// bareName has no scope and no arguments.
func bareName(name string) string {
	parts := datatype.Split(templateOf(name), "::")
	return parts[len(parts)-1]
}

func nameOf(t *datatype.Type, depth int) string {
	switch {
	case t == nil || depth > maxIndirection:
		return "void"
	case t.Name != "":
		return shorten(t.Name)
	case t.Kind == datatype.Pointer:
		return nameOf(t.Target(), depth+1) + "*"
	case t.Kind == datatype.Array:
		return nameOf(t.Element, depth+1) + "[]"
	case t.Kind == datatype.Function:
		return "function"
	}
	return "unnamed struct"
}

// shorten spells a type as a programmer would.
func shorten(name string) string {
	name = rustModules.ReplaceAllString(inlineNamespace.ReplaceAllString(name, "std::"), "$3")
	short := ""
	// The deepest arguments go first.
	for depth := maxIndirection; depth >= 0; depth-- {
		if short = plainNames.Replace(withoutDefaults(name, depth)); len(short) <= maxNameBytes {
			return short
		}
	}
	return strings.ToValidUTF8(short[:maxNameBytes], "") + "…"
}

func withoutDefaults(name string, depth int) string {
	parts := datatype.Split(strings.TrimSpace(name), "::")
	for i, part := range parts {
		open, end := strings.Index(part, "<"), strings.LastIndex(part, ">")
		if open < 0 || end < open {
			continue
		}
		arguments := datatype.Split(part[open+1:end], ",")
		template := strings.Join(append(parts[:i:i], part[:open]), "::")
		if slices.Contains(countedBlocks, template) && i == len(parts)-1 && end == len(part)-1 && depth > 0 {
			return withoutDefaults(arguments[0], depth-1)
		}
		kept := []string{"…"}
		if depth > 0 || strings.HasSuffix(template, "std::basic_string") && depth == 0 {
			kept = nil
			for j, argument := range arguments {
				if j == 0 || !slices.Contains(defaultArguments, templateOf(strings.TrimSpace(argument))) {
					kept = append(kept, withoutDefaults(argument, depth-1))
				}
			}
		}
		parts[i] = part[:open+1] + strings.Join(kept, ", ") + part[end:]
	}
	return strings.Join(parts, "::")
}
