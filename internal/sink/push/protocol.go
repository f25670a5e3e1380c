package push

import (
	"net/http"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/model/labelset"
)

// Protocol is Pyroscope or OTLP.
type Protocol interface {
	// path is the route under the server's base address.
	path() string
	setHeaders(http.Header)
	// marshal returns the body of a request for one profile, and its size as the server counts it.
	// The profile's time is the end of its duration.
	marshal(labels labelset.Set, p *profile.Profile) (body []byte, unpacked int, err error)
	// judge reads an answer. retry is set if the same request may yet succeed.
	judge(response *http.Response, body []byte) (retry bool, err error)
}
