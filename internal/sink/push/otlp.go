package push

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/google/pprof/profile"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	otlppb "go.opentelemetry.io/proto/otlp/profiles/v1development"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

// OTLP is OpenTelemetry's profiles signal, as protobuf over HTTP.
type OTLP struct {
	// Version is allocprof's.
	Version string
}

const otlpContentType = "application/x-protobuf"

// The field numbers of the answers. The service's generated types would bring gRPC into the binary;
// its request is the same on the wire as a ProfilesData.
const (
	responsePartialSuccess          = 1
	partialRejected, partialMessage = 1, 2
	statusMessage                   = 2
)

// attributeNames has the labels that OpenTelemetry's semantic conventions name. The rest keep ours.
var attributeNames = map[string]string{
	"service_name": "service.name", hostLabel: "host.name", "executable": "process.executable.path",
	"container_id": "container.id", "namespace": "k8s.namespace.name", "pod": "k8s.pod.name",
}

func (OTLP) path() string { return "/v1development/profiles" }

func (OTLP) setHeaders(header http.Header) {
	header.Set("Content-Type", otlpContentType)
	header.Set("Content-Encoding", "gzip")
}

// marshal makes an OTLP profile of each sample type.
func (o OTLP) marshal(labels labelset.Set, p *profile.Profile) (body []byte, unpacked int, err error) {
	resource := &resourcepb.Resource{}
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		resource.Attributes = append(resource.Attributes, &commonpb.KeyValue{Key: cmp.Or(attributeNames[name], name), Value: stringValue(labels[name])})
	}
	tables := newDictionary(p)
	scope := &otlppb.ScopeProfiles{Scope: &commonpb.InstrumentationScope{Name: "allocprof", Version: o.Version}}
	for column, sampleType := range p.SampleType {
		converted := &otlppb.Profile{
			SampleType: tables.valueType(sampleType), PeriodType: tables.valueType(p.PeriodType), Period: p.Period,
			TimeUnixNano: uint64(p.TimeNanos - p.DurationNanos), DurationNano: uint64(p.DurationNanos), ProfileId: make([]byte, 16),
		}
		rand.Read(converted.ProfileId)
		for i, sample := range p.Sample {
			if value := sample.Value[column]; value != 0 {
				converted.Samples = append(converted.Samples, &otlppb.Sample{StackIndex: int32(i + 1), Values: []int64{value}})
			}
		}
		scope.Profiles = append(scope.Profiles, converted)
	}
	message, err := proto.Marshal(&otlppb.ProfilesData{
		ResourceProfiles: []*otlppb.ResourceProfiles{{Resource: resource, ScopeProfiles: []*otlppb.ScopeProfiles{scope}}},
		Dictionary:       tables.ProfilesDictionary,
	})
	if err != nil {
		return nil, 0, err
	}
	var packed bytes.Buffer
	err = pprofile.Compress(&packed, func(w io.Writer) error {
		_, err := w.Write(message)
		return err
	})
	return packed.Bytes(), len(message), err
}

func (OTLP) judge(response *http.Response, body []byte) (retry bool, err error) {
	isProtobuf := strings.HasPrefix(response.Header.Get("Content-Type"), otlpContentType)
	reason := string(body)
	if isProtobuf {
		reason = string(fieldOf(body, statusMessage))
	}
	switch response.StatusCode {
	case http.StatusOK, http.StatusAccepted, http.StatusNoContent:
		if !isProtobuf && len(body) > 0 {
			return false, errors.New("the answer is not OTLP's")
		}
		partial := fieldOf(body, responsePartialSuccess)
		if rejected, _ := protowire.ConsumeVarint(fieldOf(partial, partialRejected)); rejected > 0 {
			return false, refusal(response, "but rejected: "+string(fieldOf(partial, partialMessage)))
		}
		return false, nil
	case http.StatusNotFound:
		return false, refusal(response, "(a Collector needs a profiles pipeline, and --feature-gates=service.profilesSupport)")
	case http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		// The specification allows a retry after these alone.
		retry = true
	}
	return retry, refusal(response, reason)
}

// fieldOf returns the contents of a message's field, or nil. A number stays encoded.
func fieldOf(message []byte, wanted protowire.Number) []byte {
	for {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil
		}
		if number == wanted {
			value := message[protowire.SizeTag(number):size]
			if kind == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			return value
		}
		message = message[size:]
	}
}

func stringValue(text string) *commonpb.AnyValue {
	return &commonpb.AnyValue{Value: &commonpb.AnyValue_StringValue{StringValue: text}}
}

// dictionary holds a pprof profile's tables. Entry 0 of each must be empty, so pprofile.Builder's
// IDs, which count from 1, are the indexes. Sample i has stack i+1.
type dictionary struct {
	*otlppb.ProfilesDictionary
	strings map[string]int32
}

func newDictionary(p *profile.Profile) dictionary {
	d := dictionary{strings: map[string]int32{"": 0}, ProfilesDictionary: &otlppb.ProfilesDictionary{
		MappingTable: []*otlppb.Mapping{{}}, LocationTable: []*otlppb.Location{{}}, FunctionTable: []*otlppb.Function{{}},
		LinkTable:   []*otlppb.Link{{TraceId: make([]byte, 16), SpanId: make([]byte, 8)}},
		StringTable: []string{""}, AttributeTable: []*otlppb.KeyValueAndUnit{{}}, StackTable: []*otlppb.Stack{{}},
	}}
	for _, m := range p.Mapping {
		mapping := &otlppb.Mapping{MemoryStart: m.Start, MemoryLimit: m.Limit, FileOffset: m.Offset, FilenameStrindex: d.index(m.File)}
		if m.BuildID != "" {
			mapping.AttributeIndices = []int32{int32(len(d.AttributeTable))}
			d.AttributeTable = append(d.AttributeTable, &otlppb.KeyValueAndUnit{KeyStrindex: d.index("process.executable.build_id.gnu"), Value: stringValue(m.BuildID)})
		}
		d.MappingTable = append(d.MappingTable, mapping)
	}
	for _, f := range p.Function {
		d.FunctionTable = append(d.FunctionTable, &otlppb.Function{NameStrindex: d.index(f.Name), SystemNameStrindex: d.index(f.SystemName), FilenameStrindex: d.index(f.Filename)})
	}
	for _, l := range p.Location {
		location := &otlppb.Location{MappingIndex: int32(l.Mapping.ID), Address: l.Address}
		for _, line := range l.Line {
			location.Lines = append(location.Lines, &otlppb.Line{FunctionIndex: int32(line.Function.ID), Line: line.Line})
		}
		d.LocationTable = append(d.LocationTable, location)
	}
	for _, sample := range p.Sample {
		stack := &otlppb.Stack{LocationIndices: make([]int32, len(sample.Location))}
		for i, l := range sample.Location {
			stack.LocationIndices[i] = int32(l.ID)
		}
		d.StackTable = append(d.StackTable, stack)
	}
	return d
}

func (d dictionary) index(text string) int32 {
	i, known := d.strings[text]
	if !known {
		i = int32(len(d.StringTable))
		d.strings[text], d.StringTable = i, append(d.StringTable, text)
	}
	return i
}

func (d dictionary) valueType(t *profile.ValueType) *otlppb.ValueType {
	return &otlppb.ValueType{TypeStrindex: d.index(t.Type), UnitStrindex: d.index(t.Unit)}
}
