package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestDeletedPluginsAreClosedAndKeepTheirNames(t *testing.T) {
	testenv.Root(t)
	var plugins []string
	for i := range 3 {
		plugins = append(plugins, build(t, "reloads.c", "-DPLUGIN", "-shared", "-fPIC", fmt.Sprintf("-Wl,--build-id=0xaabbcc0%d", i)))
	}
	program := start(t, build(t, "reloads.c"), plugins...)
	run := attach(t, program.Process.Pid, exact(1)...)
	holds := func(plugin string) bool {
		links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", run.Process.Pid))
		for _, link := range links {
			if path, _ := os.Readlink(link); strings.HasPrefix(path, plugin) {
				return true
			}
		}
		return false
	}
	for _, plugin := range plugins {
		program.Advance("loaded")
		testenv.Eventually(t, "the plugin is opened", func() bool { return holds(plugin) })
	}
	program.Advance("done")
	for _, plugin := range plugins {
		testenv.Eventually(t, "the plugin is closed", func() bool { return !holds(plugin) })
	}
	if got := run.stop().under("plugin_allocates").total("inuse_space"); got != 3<<20 {
		t.Errorf("got %d bytes under the plugins' function, want 3 MiB", got)
	}
}
