package labels

import (
	"cmp"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

var (
	// containerName matches ID (cgroupfs), RUNTIME-ID.scope (systemd) and SLICE:RUNTIME:ID (a
	// cgroupfs runtime under a systemd kubelet).
	containerName = regexp.MustCompile(`(?:^|[-:])([0-9a-f]{64})(?:\.scope)?$`)
	// podName matches a UUID, in which systemd has _ for -, or the hash that a static pod has.
	podName = regexp.MustCompile(`(?:^|-)pod([0-9a-f_-]{32,36})(?:$|\.slice)`)
)

// chooseCgroup picks one path from a /proc/PID/cgroup. Under cgroup v1 a runtime may move a container
// in some hierarchies only, and a host without systemd leaves the first two at their root.
func chooseCgroup(cgroups string) string {
	paths := map[string]string{}
	for line := range strings.Lines(cgroups) {
		if fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); len(fields) == 3 && fields[2] != "/" {
			for controller := range strings.SplitSeq(fields[1], ",") {
				paths[controller] = strings.TrimSuffix(fields[2], " (deleted)")
			}
		}
	}
	preferred := []string{paths["name=systemd"], paths[""], paths["memory"], paths["cpu"], paths["pids"]}
	first := cmp.Or(preferred...)
	for _, other := range preferred {
		if other != first && parseCgroup(other).container != "" && parseCgroup(first).container == "" {
			return other
		}
	}
	return first
}

// place is what a cgroup's path says. Where they nest, the innermost of each kind counts.
type place struct{ unit, container, podUID string }

func parseCgroup(cgroup string) place {
	var p place
	for name := range strings.SplitSeq(cgroup, "/") {
		if pod := podName.FindStringSubmatch(name); pod != nil {
			p.podUID = strings.ReplaceAll(pod[1], "_", "-")
		}
		// conmon watches a container from outside it.
		if container := containerName.FindStringSubmatch(name); container != nil && !strings.Contains(name, "conmon-") {
			p.container, p.unit = container[1], ""
		} else if kind := path.Ext(name); kind == ".service" || kind == ".scope" {
			p.unit = stableUnit(name)
		}
	}
	return p
}

func namespaceDepth(initCgroups string) int { return strings.Count(chooseCgroup(initCgroups), "/..") }

// findNamespaceRoot returns the host's name for our cgroup, if we are in a cgroup namespace. The
// kernel then gives paths relative to it, and the host's init is one ".." away for each level.
func findNamespaceRoot(hostCgroups fs.FS, initCgroups string, self int) string {
	depth := namespaceDepth(initCgroups)
	if depth == 0 {
		return ""
	}
	lists, _ := fs.Glob(hostCgroups, strings.Repeat("*/", depth)+"cgroup.procs")
	for _, list := range lists {
		if members, _ := fs.ReadFile(hostCgroups, list); slices.Contains(strings.Fields(string(members)), strconv.Itoa(self)) {
			return path.Dir(list)
		}
	}
	return ""
}
