package filter

import (
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/process/labels"
)

var processes = []labels.Identity{
	{Comm: "nginx", Executable: "/usr/sbin/nginx", Cgroup: "/system.slice/nginx.service"},
	{Comm: "worker 3", Executable: "/opt/shop/bin/shop", Cgroup: `/system.slice/shop\x2deu.service/workers`},
	{Comm: "systemd-journal", Executable: "/usr/lib/systemd/systemd-journald", Cgroup: "/system.slice/systemd-journald.service"},
	{Comm: "nightly-reporte", Executable: "/usr/bin/python3.11", Cgroup: "/user.slice/session-4.scope"},
	{Comm: "a\nb\xff", Executable: "/tmp/a\nb\xff", Cgroup: "/system.slice2"},
}

func TestAllows(t *testing.T) {
	// allowed has a mark for each of the processes.
	for _, c := range []struct{ include, exclude, allowed string }{
		{"", "", "xxxxx"},
		{"nginx", "", "x...."},
		{"ngin", "", "....."},
		{"nginx, shop", "", "xx..."},
		{"name=worker ?", "", ".x..."},
		{"worker [!0-2]", "", ".x..."},
		{"systemd-journald", "", "..x.."},
		{"systemd-journal-remote", "", "....."},
		{"nightly-reporter.py", "", "...x."},
		{"nightly-reporter*", "", "...x."},
		{"python3.1[0-9]", "", "...x."},
		{"exe=/usr/*", "", "x.xx."},
		{"exe=/usr", "", "....."},
		{"exe=bin/shop", "", ".x..."},
		{"cgroup=/system.slice", "", "xxx.."},
		{"cgroup=/system.slice/", "", "xxx.."},
		{"cgroup=/", "", "xxxxx"},
		{"cgroup=nginx.service", "", "x...."},
		{"cgroup=/nginx.service", "", "....."},
		{`cgroup=shop\x2deu.service`, "", ".x..."},
		{"", "exe=/tmp/*", "xxxx."},
		{"cgroup=/system.slice", "systemd-*", "xx..."},
		{"nginx", "nginx", "....."},
	} {
		var f Filter
		for rules, text := range map[*Rules]string{&f.Include: c.include, &f.Exclude: c.exclude} {
			if text == "" {
				continue
			}
			if err := rules.Set(text); err != nil {
				t.Fatal(err)
			}
		}
		got := ""
		for _, process := range processes {
			got += map[bool]string{true: "x", false: "."}[f.Allows(process)]
		}
		if got != c.allowed {
			t.Errorf("-include %q -exclude %q allows %s, want %s", f.Include, f.Exclude, got, c.allowed)
		}
	}
}

func TestBadRulesSayWhatToWrite(t *testing.T) {
	for text, want := range map[string]string{
		"": "empty", "exe=": "empty", "nginx,": "empty", "pid=4": "use name, exe or cgroup",
		"/usr/sbin/nginx": "put exe=", "[z-a]": "not a glob", "cgroup=\xff": "not a glob",
	} {
		if err := new(Rules).Set(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
