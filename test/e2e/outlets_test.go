package e2e

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/crypto/bcrypt"
)

func fileWith(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestPushCarriesTheCredentialsOfItsFlags(t *testing.T) {
	binary, secret := build(t, "lives.c"), fileWith(t, "sesame\n")
	for want, flags := range map[string][]string{
		"/push.v1.PusherService/Push Basic b3BzOnNlc2FtZQ== for shop": {"-push-user", "ops", "-push-password-file", secret, "-push-tenant", "shop", "-push"},
		"/v1development/profiles Bearer sesame for ":                  {"-push-token-file", secret, "-otlp"},
	} {
		var got string
		var mu sync.Mutex
		store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			got = r.URL.Path + " " + r.Header.Get("Authorization") + " for " + r.Header.Get("X-Scope-OrgID")
			w.Header().Set("Content-Type", "application/proto")
		}))
		result, _ := launch(t, append(flags, store.URL), binary, "steady")
		if store.Close(); got != want {
			t.Errorf("the store got %q, want %q:\n%s", got, want, result.stderr)
		}
	}
}

func TestMetricsKeepToTheirPasswordAndTheirCap(t *testing.T) {
	hash, err := bcrypt.GenerateFromPassword([]byte("sesame"), bcrypt.MinCost)
	if err != nil {
		t.Fatal(err)
	}
	program := start(t, build(t, "edges.c"))
	run := attach(t, program.Process.Pid, exact(1, "-max-stacks", "2", "-web-config", fileWith(t, "basic_auth_users: {ops: '"+string(hash)+"'}"))...)
	program.Advance("done")
	// Two stacks, and "other".
	for user, want := range map[string]int{"": 0, "ops:wrong@": 0, "ops:sesame@": 3} {
		response, err := http.Get("http://" + user + run.address + "/metrics")
		if err != nil {
			t.Fatal(err)
		}
		body, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if got := strings.Count(string(body), "\nallocprof_stack_info{"); got != want {
			t.Errorf("%q gets %s and %d stacks, want %d", user, response.Status, got, want)
		}
	}
}
