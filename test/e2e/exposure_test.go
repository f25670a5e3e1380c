package e2e

import (
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

func TestViewAnswersOnlyItsUser(t *testing.T) {
	testenv.Root(t)
	const sudoUID, otherUID = 54321, 54322
	t.Setenv("SUDO_UID", "54321")
	t.Setenv("SUDO_GID", "54321")
	url := view(t, reporttest.Mapper().Save(t, "mapper.pb.gz")) + "api/profile"
	for _, c := range []struct {
		uid       uint32
		host      string
		isAllowed bool
	}{{0, "localhost", true}, {sudoUID, "localhost:2222", true}, {otherUID, "localhost", false}, {sudoUID, "other.example", false}} {
		client := exec.Command(testenv.Tool(t, "busybox"), "wget", "-Y", "off", "-O", "-", "--header", "Host: "+c.host, url)
		client.Dir = "/"
		client.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: c.uid, Gid: c.uid}}
		result := finish(t, client)
		if strings.Contains(result.stdout, "map_segment") != c.isAllowed || strings.Contains(result.stderr, "403 Forbidden") == c.isAllowed {
			t.Errorf("%+v: got %d bytes, and %s", c, len(result.stdout), result.stderr)
		}
	}
}
