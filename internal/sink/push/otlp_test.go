package push

import (
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	otlppb "go.opentelemetry.io/proto/otlp/profiles/v1development"
	"google.golang.org/protobuf/proto"
)

// test/collector does the same against the Collector's own receiver.
func TestOTLPRequest(t *testing.T) {
	var data otlppb.ProfilesData
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		unzipped, err := gzip.NewReader(r.Body)
		if err != nil || r.URL.Path != "/base/v1development/profiles" {
			http.NotFound(w, r)
			return
		}
		body, _ := io.ReadAll(unzipped)
		proto.Unmarshal(body, &data)
	}))
	defer server.Close()
	r := newRig(t, Options{URL: server.URL + "/base/", Protocol: OTLP{}, Labels: map[string]string{"host": "a"}})
	r.heap.Alloc(r.process, 100, "work")
	if err := r.stop(); err != nil || r.metric(sent) != 1 {
		t.Fatal(err)
	}
	d, resource := data.Dictionary, data.ResourceProfiles[0]
	var got []string
	for _, attribute := range resource.Resource.Attributes {
		got = append(got, attribute.Key, attribute.Value.GetStringValue())
	}
	for _, p := range resource.ScopeProfiles[0].Profiles {
		leaf := d.LocationTable[d.StackTable[p.Samples[0].StackIndex].LocationIndices[0]].Lines[0]
		got = append(got, d.StringTable[p.SampleType.TypeStrindex], fmt.Sprint(p.Samples[0].Values), d.StringTable[d.FunctionTable[leaf.FunctionIndex].NameStrindex])
	}
	const want = "comm app host.name a service.name app alloc_objects [1] work alloc_space [100] work inuse_objects [1] work inuse_space [100] work"
	if strings.Join(got, " ") != want {
		t.Errorf("got %q", got)
	}
}

func TestOTLPAnswers(t *testing.T) {
	for _, c := range []struct {
		status            int
		contentType, body string
		retry             bool
		want              string
	}{
		{200, otlpContentType, "", false, ""},
		{200, otlpContentType, "\x0a\x06\x12\x04hint", false, ""},
		{200, otlpContentType, "\x0a\x08\x08\x02\x12\x04full", false, "but rejected: full"},
		{200, "text/html", "<html>", false, "not OTLP's"},
		{400, otlpContentType, "\x08\x03\x12\x03bad", false, "bad"},
		{404, "text/plain", "", false, "service.profilesSupport"},
		{429, "text/plain", "slow down", true, "slow down"},
		{503, otlpContentType, "\x12\x7fcut short", true, "Service Unavailable"},
	} {
		response := &http.Response{StatusCode: c.status, Status: http.StatusText(c.status), Header: http.Header{"Content-Type": {c.contentType}}}
		retry, err := OTLP{}.judge(response, []byte(c.body))
		if retry != c.retry || (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%d %q gives %v, %v", c.status, c.body, retry, err)
		}
	}
}
