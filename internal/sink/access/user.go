package access

import (
	"crypto/rand"
	"crypto/subtle"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"

	"github.com/allocprof/allocprof/internal/process/sudo"
)

// RequireInvokingUser returns a handler that serves only the user who ran allocprof, and the URL to
// give that user. listenAddress is the address as the user gave it, and bound the listener's.
//
// A client on this host is identified by the owner of its socket. One on another host cannot be, so
// the URL of a listener that is not on loopback has a secret token.
func RequireInvokingUser(listenAddress string, bound net.Addr, next http.Handler) (handler http.Handler, url string) {
	local := RequireLocalHost(listenAddress, next)
	handler = http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if err := checkPeer(request); err != nil {
			http.Error(w, fmt.Sprintf("allocprof view answers only the user who ran it: %v: open the URL that it printed as that user, or share a file from `allocprof view -o report.html`", err), http.StatusForbidden)
			return
		}
		local.ServeHTTP(w, request)
	})
	url = fmt.Sprintf("http://%s/", bound)
	if IsLoopback(bound) {
		return handler, url
	}
	token := rand.Text()
	return routeByToken(token, next, handler), url + "?token=" + token
}

// checkPeer also accepts root, which can read the files anyway.
func checkPeer(request *http.Request) error {
	client, err := netip.ParseAddrPort(request.RemoteAddr)
	if err != nil {
		return err
	}
	server := request.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	uid, err := findPeerUID(client, server.AddrPort())
	if err != nil {
		return err
	}
	caller := sudo.Caller()
	if uid == 0 || int(uid) == os.Geteuid() || caller != nil && uid == caller.Uid {
		return nil
	}
	return fmt.Errorf("the client has UID %d", uid)
}

// routeByToken passes a request that has the token to authorized, and any other to fallback. It
// stores the token in a cookie, for the page's own requests.
func routeByToken(token string, authorized, fallback http.Handler) http.Handler {
	// Cookies are not scoped by port, so each server needs its own name.
	cookieName := "allocprof-" + rand.Text()[:8]
	isToken := func(value string) bool { return subtle.ConstantTimeCompare([]byte(value), []byte(token)) == 1 }
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		cookie, err := request.Cookie(cookieName)
		switch {
		case isToken(request.URL.Query().Get("token")):
			http.SetCookie(w, &http.Cookie{Name: cookieName, Value: token, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode})
			authorized.ServeHTTP(w, request)
		case err == nil && isToken(cookie.Value):
			authorized.ServeHTTP(w, request)
		default:
			fallback.ServeHTTP(w, request)
		}
	})
}
