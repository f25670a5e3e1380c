package labels

import (
	"path"
	"regexp"
	"strings"
)

var (
	// scopeKind is the part of a scope's name before any number or detail: "session", "app".
	scopeKind = regexp.MustCompile(`^[^-0-9]*-?`)
	// generated matches what systemd-run, D-Bus, socket activation and random IDs put in a
	// service's name, after the part that is worth keeping.
	generated = regexp.MustCompile(`^(run-)(?:u\d+|r[0-9a-f]+|p\d+-i\d+.*|\d+)$|^(dbus-):.*|^(.*?@)\d+-(?:[\d:\[]|vsock).*|` +
		`^(.*?)(?:[0-9a-f]{16}|[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}).*`)
)

// stableUnit puts * for the part of a unit's name that is new each time, which would make
// new series for every login, connection or job.
func stableUnit(unit string) string {
	kind := path.Ext(unit)
	// systemd puts _ before a name that might clash with a file of the kernel's.
	name := strings.TrimPrefix(strings.TrimSuffix(unit, kind), "_")
	if kind == ".service" {
		return generated.ReplaceAllString(name, "$1$2$3$4*") + kind
	}
	if stable := scopeKind.FindString(name); stable != name {
		return stable + "*" + kind
	}
	return name + kind
}

// serviceOf returns the name of the service that a unit runs, or "" if it runs whatever it is given.
func serviceOf(unit string) string {
	name, isService := strings.CutSuffix(unit, ".service")
	name, _, _ = strings.Cut(name, "@")
	if !isService || name == "user" || strings.Contains(name, "*") {
		return ""
	}
	return name
}
