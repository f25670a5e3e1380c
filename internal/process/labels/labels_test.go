package labels

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"time"
	"unicode/utf8"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

const (
	webID     = "3f1c5a7e9b2d4f6081a3c5e7092b4d6f8a1c3e5079b2d4f6a8c0e1f3a5b7c9d2"
	otherID   = "aa1c5a7e9b2d4f6081a3c5e7092b4d6f8a1c3e5079b2d4f6a8c0e1f3a5b7c9ff"
	podUID    = "0b9e2c41-7d3a-4f58-9c16-e5a8d2b7f034"
	staticUID = "6e1f0c9a4b7d2e8f3a5c1b9d7e0f2a4c"
)

// expand fills in the IDs, which are too long to read in a table.
var expand = strings.NewReplacer("$WEB", webID, "$OTHER", otherID, "$UID", podUID, "$STATIC", staticUID,
	"$SLICE", "kubepods-burstable-pod"+strings.ReplaceAll(podUID, "-", "_")+".slice").Replace

func addFolders(t testing.TB, root string, names ...string) {
	for _, name := range names {
		if err := os.MkdirAll(filepath.Join(root, "var/log", expand(name)), 0o755); err != nil {
			t.Fatal(err)
		}
	}
}

func nodeReader(t testing.TB) (_ *Reader, root string) {
	root = t.TempDir()
	addFolders(t, root, "pods/shop_web-7d9f-x2k_$UID", "pods/kube-system_etcd-n1_$STATIC", "pods/stray",
		"containers/web-7d9f-x2k_shop_front-end-$WEB.log", "containers/stray.log")
	return NewReader(root), root
}

func TestLabelsFromCgroups(t *testing.T) {
	const (
		web     = "container_id=$WEB namespace=shop pod=web-7d9f-x2k service_name=shop/front-end"
		sandbox = "container_id=$OTHER namespace=shop pod=web-7d9f-x2k service_name=shop/app"
		plain   = "container_id=$OTHER service_name=app"
	)
	reader, _ := nodeReader(t)
	for cgroups, want := range map[string]string{
		"":                               "service_name=app",
		"0::/":                           "service_name=app",
		"0::/system.slice/nginx.service": "systemd_unit=nginx.service service_name=nginx",
		"0::/system.slice/systemd-udevd.service/udev":                             "systemd_unit=systemd-udevd.service service_name=systemd-udevd",
		"0::/system.slice/old.service (deleted)":                                  "systemd_unit=old.service service_name=old",
		"0::/system.slice/system-postgresql.slice/postgresql@15-main.service":     "systemd_unit=postgresql@15-main.service service_name=postgresql",
		"0::/user.slice/user-1000.slice/session-412.scope":                        "systemd_unit=session-*.scope service_name=app",
		"0::/user.slice/user-1000.slice/user@1000.service":                        "systemd_unit=user@1000.service service_name=app",
		"0::/user.slice/user-1000.slice/user@1000.service/app.slice/sync.service": "systemd_unit=sync.service service_name=sync",
		"0::/system.slice/run-u77.service":                                        "systemd_unit=run-*.service service_name=app",
		"4:memory:/system.slice\n1:name=systemd:/system.slice/cron.service\n0::/": "systemd_unit=cron.service service_name=cron",

		"0::/system.slice/docker-$OTHER.scope":                                 plain,
		"5:cpu,cpuacct:/docker/$OTHER\n0::/":                                   plain,
		"4:memory:/docker/$OTHER\n0::/system.slice/containerd.service":         plain,
		"0::/machine.slice/libpod-$OTHER.scope/container":                      plain,
		"0::/user.slice/user@1000.service/user.slice/libpod-$OTHER.scope":      plain,
		"0::/libpod_parent/libpod-$OTHER":                                      plain,
		"0::/machine.slice/libpod-conmon-$OTHER.scope":                         "systemd_unit=libpod-*.scope service_name=app",
		"0::/system.slice/docker-$OTHER.scope/system.slice/redis.service":      "container_id=$OTHER systemd_unit=redis.service service_name=redis",
		"0::/kubepods.slice/kubepods-burstable.slice/$SLICE/docker-$WEB.scope": web,
		"0::/kubepods.slice/kubepods-burstable.slice/$SLICE/crio-$WEB.scope":   web,
		"0::/docker/$OTHER/kubelet.slice/$SLICE/cri-containerd-$WEB.scope":     web,
		"3:memory:/kubepods/burstable/pod$UID/$WEB":                            web,
		"0::/../$WEB": web,
		"0::/../../$SLICE/cri-containerd-$OTHER.scope":                           sandbox,
		"0::/system.slice/containerd.service/$SLICE:cri-containerd:$OTHER":       sandbox,
		"0::/kubepods/pod$STATIC/$OTHER":                                         "container_id=$OTHER namespace=kube-system pod=etcd-n1 service_name=kube-system/app",
		"0::/kubepods/besteffort/pod11111111-2222-3333-4444-555555555555/$OTHER": plain,
	} {
		wanted := map[string]string{"executable": "/opt/app"}
		for pair := range strings.FieldsSeq(expand(want)) {
			name, value, _ := strings.Cut(pair, "=")
			wanted[name] = value
		}
		if got := reader.identify("app", "/opt/app", expand(cgroups)+"\n").Labels; !maps.Equal(got, wanted) {
			t.Errorf("%q:\n got %v\nwant %v", cgroups, got, wanted)
		}
	}
}

func TestGeneratedUnitNamesAreFolded(t *testing.T) {
	for unit, want := range map[string]string{
		"init.scope":                          "init.scope",
		"session-c2.scope":                    "session-*.scope",
		"run-xyz.scope":                       "run-*.scope",
		"app-gnome-firefox-4312.scope":        "app-*.scope",
		"snap.lxd.lxc.$UID.scope":             "snap.lxd.lxc.*.scope",
		"run-r$STATIC.service":                "run-*.service",
		"run-p4312-i4612.service":             "run-*.service",
		"run-reports.service":                 "run-reports.service",
		"sshd@7-10.0.0.1:22-10.0.0.2.service": "sshd@*.service",
		"systemd-coredump@3-4312-0.service":   "systemd-coredump@*.service",
		"dbus-:1.2-org.kde.kded@0.service":    "dbus-*.service",
		"job-$UID.service":                    "job-*.service",
		"worker@2.service":                    "worker@2.service",
		"php8.2-fpm.service":                  "php8.2-fpm.service",
		"_cpu.service":                        "cpu.service",
	} {
		if got := stableUnit(expand(unit)); got != want {
			t.Errorf("%s: got %s, want %s", unit, got, want)
		}
	}
}

func TestPodThatStartsLaterIsFound(t *testing.T) {
	reader, root := nodeReader(t)
	cgroups := expand("0::/kubepods/$OTHER")
	if pod := reader.identify("db", "/db", cgroups).Labels["pod"]; pod != "" {
		t.Fatalf("pod %q before there is one", pod)
	}
	addFolders(t, root, "containers/db-0_shop_db-$OTHER.log")
	os.Chtimes(filepath.Join(root, "var/log/containers"), time.Time{}, time.Now().Add(time.Second))
	if pod := reader.identify("db", "/db", cgroups).Labels["pod"]; pod != "db-0" {
		t.Errorf("pod %q, want db-0", pod)
	}
}

func TestCgroupNamespaceIsUndone(t *testing.T) {
	host := fstest.MapFS{
		"kubepods/podA/other/cgroup.procs": {Data: []byte("4312\n")},
		"kubepods/podB/self/cgroup.procs":  {Data: []byte("7\n431\n")},
	}
	if root := findNamespaceRoot(host, "0::/init.scope\n", 431); root != "" {
		t.Errorf("root %q outside any namespace", root)
	}
	reader := &Reader{namespaceRoot: findNamespaceRoot(host, "0::/../../../init.scope\n", 431)}
	for seen, want := range map[string]string{
		"/": "/kubepods/podB/self", "/../../podA/other": "/kubepods/podA/other", "/../../../system.slice/a.service": "/system.slice/a.service",
	} {
		if got := reader.identify("a", "/a", "0::"+seen).Cgroup; got != want {
			t.Errorf("%s: got %s, want %s", seen, got, want)
		}
	}
}

func TestReadRestoresACutName(t *testing.T) {
	const name = "a-rather-long-program-name"
	program := filepath.Join(t.TempDir(), name)
	os.Rename(testenv.Copy(t, testenv.Tool(t, "sh"), filepath.Dir(program)), program)
	running := testenv.StartProgram(t, exec.Command(program, "-c", "echo ready; read line"))
	process, err := proc.Open(running.Process.Pid)
	if err != nil {
		t.Fatal(err)
	}
	defer process.Close()
	id := NewReader("/").Read(process)
	if id.Comm != name[:MaxComm] || id.Labels["executable"] != program || !strings.HasPrefix(id.Cgroup, "/") {
		t.Errorf("got %+v", id)
	}
	if got := programName(id.Comm, id.Executable); got != name {
		t.Errorf("program %q, want %q", got, name)
	}
}

func FuzzLabelsAreSafe(f *testing.F) {
	f.Add("\x1b[2J\xff", strings.Repeat("/é", 2000), "0::/a\x00\r.service\n::\n:")
	f.Add("", "", expand("0::/../$SLICE/$WEB/.scope/@.service"))
	reader, _ := nodeReader(f)
	f.Fuzz(func(t *testing.T, comm, executable, cgroups string) {
		labels := reader.identify(comm, executable, cgroups).Labels
		for name, value := range labels {
			if value == "" || len(value) > 256 || !utf8.ValidString(value) || strings.ContainsAny(value, "\x00\x1b\r\n") {
				t.Errorf("%s is %q", name, value)
			}
		}
		if labels["service_name"] == "" {
			t.Error("no service_name")
		}
	})
}

func TestFixed(t *testing.T) {
	var fixed Fixed
	for _, text := range []string{"region=eu, env = prod", "query=a=b", "service_name=shop", "region=eu"} {
		if err := fixed.Set(text); err != nil {
			t.Error(err)
		}
	}
	for _, text := range []string{"", "zone", "zone=", "=a", "1st=a", "my-zone=a", "__name__=a", "comm=a", "pod=a", "zone=\x1b", "region=us"} {
		if fixed.Set(text) == nil {
			t.Errorf("%q was accepted", text)
		}
	}
	if got, want := fixed.String(), "env=prod,query=a=b,region=eu,service_name=shop"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func BenchmarkRead(b *testing.B) {
	reader, _ := nodeReader(b)
	self, err := proc.Open(os.Getpid())
	if err != nil {
		b.Fatal(err)
	}
	defer self.Close()
	for b.Loop() {
		reader.Read(self)
	}
}

func BenchmarkIdentifyInAPod(b *testing.B) {
	reader, _ := nodeReader(b)
	cgroups := expand("0::/kubepods.slice/kubepods-burstable.slice/$SLICE/cri-containerd-$OTHER.scope\n")
	for b.Loop() {
		reader.identify("app", "/opt/app", cgroups)
	}
}

func TestLongPodNamesKeepTheirContainers(t *testing.T) {
	long := strings.Repeat("n", 50)
	for _, c := range []struct {
		podLength                  int
		web, other, asWeb, asOther string
	}{
		{176, "web", "db", "web", "db"},                          // the longest name that is whole
		{177, "web", "proxy", "web", "proxy"},                    // the IDs are cut
		{210, "web", long, "web", long},                          // the other's ID is gone, and its name cut
		{210, "web-" + long, "", "web-" + long, ""},              // the only container
		{210, "web-" + long, "db-" + long, "program", "program"}, // nothing tells them apart
	} {
		root, pod := t.TempDir(), strings.Repeat("p", c.podLength)
		for id, name := range map[string]string{webID: c.web, otherID: c.other} {
			if link := pod + "_shop_" + name + "-" + id; name != "" {
				addFolders(t, root, "pods/shop_"+pod+"_$UID/"+name, "containers/"+link[:min(len(link), 251)]+".log")
			}
		}
		for id, want := range map[string]string{webID: c.asWeb, otherID: c.asOther} {
			got := NewReader(root).identify("program", "/program", expand("0::/kubepods/pod$UID/"+id)).Labels
			if want != "" && (got["service_name"] != "shop/"+want || got["pod"] != pod) {
				t.Errorf("%d bytes, with %s and %s: got %v, want shop/%s", c.podLength, c.web, c.other, got, want)
			}
		}
	}
}

func TestAnUnreadableFolderIsReportedOnce(t *testing.T) {
	root := t.TempDir()
	reader := NewReader(root)
	reader.TakeError() // of this machine's cgroups
	problem := func() error {
		reader.identify("db", "/db", expand("0::/kubepods/$OTHER"))
		return reader.TakeError()
	}
	if err := problem(); err != nil {
		t.Errorf("a host with no kubelet gives %v", err)
	}
	addFolders(t, root, "pods")
	if err := os.WriteFile(filepath.Join(root, "var/log/containers"), nil, 0o644); err != nil {
		t.Fatal(err)
	}
	if first, second := problem(), problem(); first == nil || second != nil {
		t.Errorf("got %v, and then %v", first, second)
	}
}
