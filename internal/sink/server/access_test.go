package server

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
)

func getStatusWithHost(t *testing.T, client *http.Client, url, host string) int {
	request, _ := http.NewRequest(http.MethodGet, url, nil)
	request.Host = host
	response, err := client.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	return response.StatusCode
}

func TestLoopbackListenerRefusesForeignHost(t *testing.T) {
	h := newHost(t, Options{})
	for expected, hosts := range map[int][]string{
		http.StatusOK:        {"localhost", "LOCALHOST.:8000", "app.localhost:1", "127.0.0.1:2222", "127.8.9.1", "[::1]", "[::1]:80", "[::ffff:127.0.0.1]:80"},
		http.StatusForbidden: {"other.example", "localhost.other.example:80", "127.0.0.1.other.example", "notlocalhost", "192.0.2.1:80"},
	} {
		for _, host := range hosts {
			for _, path := range []string{"/", "/metrics", "/debug/pprof/heap"} {
				if status := getStatusWithHost(t, http.DefaultClient, fmt.Sprint("http://", h.Addr(), path), host); status != expected {
					t.Errorf("%s with Host %s: got %d, expected %d", path, host, status, expected)
				}
			}
		}
	}
}

func TestWebConfigAllowsAnyHost(t *testing.T) {
	options, client := secured(t)
	url := fmt.Sprint("https://ops:sesame@", newHost(t, options).Addr(), "/metrics")
	if status := getStatusWithHost(t, client, url, "proxy.example"); status != http.StatusOK {
		t.Errorf("got %d, expected 200", status)
	}
}

func TestEmptyUsersAreAnError(t *testing.T) {
	options, client := secured(t)
	h := newHost(t, options)
	original, err := os.ReadFile(options.WebConfig)
	if err != nil {
		t.Fatal(err)
	}
	tlsLine, _, _ := strings.Cut(string(original), "\n")
	for _, users := range []string{
		"basic_auth_users:", "basic_auth_users: {}", "basic_auth_users: ~", "basic_auth_users: null", "basic_auth_users: NULL",
		"basic_auth_users: []", `basic_auth_users: ""`, "basic_auth_users: !!null", "basic_auth_users: !!map {}",
		"basic_auth_users:\n  # ops: hash", `"basic_auth_users":`, "? basic_auth_users", `"basic\x5fauth_users": {}`,
		"<<: {basic_auth_users: }", "basic_auth_users: {<<: {}}", "rate_limit: &none\nbasic_auth_users: *none",
		"basic_auth_users: {ops: }", `basic_auth_users: {"": ""}`, "basic_auth_users: {~: ~}",
		"---\nbasic_auth_users:", "...\n---\nbasic_auth_users: {ops: hash}",
	} {
		if err := os.WriteFile(options.WebConfig, []byte(tlsLine+"\n"+users+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		if checkWebConfig(options.WebConfig) == nil {
			t.Errorf("%q is accepted at the start", users)
		}
		if status, _ := fetch(client, "GET", fmt.Sprint("https://", h.Addr(), "/metrics")); status == http.StatusOK {
			t.Errorf("%q is accepted by a running server", users)
		}
	}
	if err := checkWebConfig(write(t, "tls.yml", "---\n"+tlsLine+"\n---\n")); err != nil {
		t.Errorf("TLS without users: %v", err)
	}
}
