package exporter

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/exporter/internal/heaptext"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

const maxTextBytes = 256 << 20

// textIn returns a reader of the text heap profile in a file, or nil if it holds none.
func textIn(file []byte) io.Reader {
	var in io.Reader = bytes.NewReader(file)
	if unzipped, err := gzip.NewReader(bytes.NewReader(file)); err == nil {
		in = unzipped
	}
	head := make([]byte, maxHeadBytes)
	if _, err := io.ReadFull(in, head); err != nil || !heaptext.Recognize(head) {
		return nil
	}
	return io.MultiReader(bytes.NewReader(head), in)
}

// parseText parses the text of textIn. source is the file, whose time stands in for the profile's.
func parseText(text, source io.Reader, allowed *allowance) (p *profile.Profile, err error) {
	var written time.Time
	if file, ok := source.(*os.File); ok {
		if info, err := file.Stat(); err == nil {
			written = info.ModTime()
		}
	}
	data, err := io.ReadAll(io.LimitReader(text, maxTextBytes+1))
	if len(data) > maxTextBytes {
		return nil, limitError("it has more than " + human.Bytes(maxTextBytes) + " of text")
	}
	if err := allowed.spend(float64(3*len(data) + sampleMemory*bytes.Count(data, []byte("@")) + entryMemory*bytes.Count(data, []byte("0x")))); err != nil {
		return nil, err
	}
	if err == nil {
		p, err = heaptext.Parse(data, written)
	}
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, errTruncated
	case err != nil:
		return nil, fmt.Errorf("the file is corrupt (%.200s): copy or take it again", err)
	}
	return p, nil
}

// renameLegacyTypes gives today's names to the sample types of a text profile that has only live
// blocks, which keeps them when pprof converts it.
func renameLegacyTypes(p *profile.Profile) {
	if len(p.SampleType) == 2 && p.SampleType[0].Type == "objects" && p.SampleType[1].Type == "space" {
		p.SampleType[0].Type, p.SampleType[1].Type = model.Live.Objects, model.Live.Space
	}
}
