package symbolize

import "strings"

// FullName returns a Line's Function with the template arguments that were left out of it for its
// length, or nothing if there are none. systemName is the Line's.
func FullName(function, systemName string) string {
	// Both manglings open a list of arguments with an I.
	if !isMangled(systemName) || !strings.Contains(systemName, "I") {
		return ""
	}
	if name := demangled(systemName); name != systemName && name != function && strings.Contains(name, "<") {
		return name
	}
	return ""
}
