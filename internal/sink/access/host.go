// Package access decides which HTTP requests a local listener answers.
package access

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

// IsLoopback reports whether addr is a TCP address that only this host can connect to.
func IsLoopback(addr net.Addr) bool {
	tcp, ok := addr.(*net.TCPAddr)
	return ok && tcp.IP.IsLoopback()
}

// RequireLocalHost refuses a request whose Host header is neither local nor the host of
// listenAddress. A web page can make its own domain resolve to 127.0.0.1 (DNS rebinding), and the
// browser then lets it read the response; that request carries the page's domain as its Host.
func RequireLocalHost(listenAddress string, next http.Handler) http.Handler {
	listenHost := parseHostname(listenAddress)
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		hostname := parseHostname(request.Host)
		if hostname != listenHost && !isLocalHostname(hostname) {
			http.Error(w, fmt.Sprintf("Host %q is not local: request localhost, or configure the proxy to send Host: localhost", request.Host), http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, request)
	})
}

// parseHostname drops the port, which a port forward may have changed.
func parseHostname(hostPort string) string {
	hostname := (&url.URL{Host: hostPort}).Hostname()
	return strings.TrimSuffix(strings.ToLower(hostname), ".")
}

func isLocalHostname(hostname string) bool {
	if ip, err := netip.ParseAddr(hostname); err == nil {
		return ip.IsLoopback() || ip.IsUnspecified()
	}
	// An HTTP/1.0 client may send no Host; a browser always does. RFC 6761 reserves *.localhost.
	return hostname == "" || hostname == "localhost" || strings.HasSuffix(hostname, ".localhost")
}
