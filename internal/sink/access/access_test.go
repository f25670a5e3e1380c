package access

import (
	"io"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"testing"
)

// test/e2e has requests by other users.

func TestPeerIsKnownOnlyWhileItsSocketIsOpen(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	connection, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	client := netip.MustParseAddrPort(connection.LocalAddr().String())
	server := netip.MustParseAddrPort(listener.Addr().String())
	if uid, err := findPeerUID(client, server); err != nil || int(uid) != os.Geteuid() {
		t.Errorf("open socket: got UID %d, %v", uid, err)
	}
	if uid, err := findPeerUID(server, netip.AddrPortFrom(server.Addr(), 1)); err != errNoLocalPeer {
		t.Errorf("listener on the client's port: got UID %d, %v", uid, err)
	}
	connection.Close()
	if uid, err := findPeerUID(client, server); err != errNoLocalPeer {
		t.Errorf("closed socket: got UID %d, %v", uid, err)
	}
}

func TestRemoteClientNeedsTheToken(t *testing.T) {
	page := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "page") })
	handler, url := RequireInvokingUser(":8080", &net.TCPAddr{IP: net.IPv4zero, Port: 8080}, page)
	_, query, _ := strings.Cut(url, "?")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		request.RemoteAddr = "192.0.2.1:40000"
		handler.ServeHTTP(w, request)
	}))
	defer server.Close()
	client := server.Client()
	client.Jar, _ = cookiejar.New(nil)
	for _, step := range []struct {
		path     string
		expected int
	}{{"/", 403}, {"/?token=", 403}, {"/?token=WRONG", 403}, {"/?" + query, 200}, {"/api/page", 200}} {
		response, err := client.Get(server.URL + step.path)
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		if response.StatusCode != step.expected {
			t.Errorf("%s: got %d, expected %d", step.path, response.StatusCode, step.expected)
		}
	}
}
