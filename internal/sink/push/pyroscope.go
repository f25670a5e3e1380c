package push

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

// Pyroscope speaks the Connect protocol, whose unary call is a POST of the bare message.
type Pyroscope struct{}

// The field numbers of Pyroscope's push.v1 and types.v1. Its generated types would bring gRPC into the binary.
const (
	requestSeries               = 1
	seriesLabels, seriesSamples = 1, 2
	labelName, labelValue       = 1, 2
	sampleProfile, sampleID     = 1, 2
)

func (Pyroscope) path() string { return "/push.v1.PusherService/Push" }

func (Pyroscope) setHeaders(header http.Header) {
	header.Set("Content-Type", "application/proto")
	header.Set("Connect-Protocol-Version", "1")
}

func (Pyroscope) marshal(labels labelset.Set, p *profile.Profile) (body []byte, unpacked int, err error) {
	var packed bytes.Buffer
	if unpacked, err = pprofile.Write(&packed, p); err != nil {
		return nil, 0, err
	}
	labels = maps.Clone(labels)
	// __delta__ tells the server not to take differences, as alloc_* are differences already.
	labels["__name__"], labels["__delta__"] = "memory", "false"
	field := pprofile.AppendField
	var series []byte
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		series = field(series, seriesLabels, field(field(nil, labelName, []byte(name)), labelValue, []byte(labels[name])))
	}
	unpacked += len(series)
	series = field(series, seriesSamples, field(field(nil, sampleProfile, packed.Bytes()), sampleID, []byte(newUUID())))
	return field(nil, requestSeries, series), unpacked, nil
}

func (Pyroscope) judge(response *http.Response, body []byte) (retry bool, err error) {
	switch response.StatusCode {
	case http.StatusOK:
		if !strings.HasPrefix(response.Header.Get("Content-Type"), "application/proto") {
			return true, errors.New("the answer is not Pyroscope's")
		}
		return false, nil
	case http.StatusBadRequest, http.StatusConflict, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity:
		return false, refusal(response, string(body))
	}
	return true, refusal(response, string(body))
}

// newUUID returns a random UUID, of version 4.
func newUUID() string {
	var id [16]byte
	rand.Read(id[:])
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
}
