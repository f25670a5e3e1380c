package objfile

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/ulikunitz/xz/lzma"
)

const (
	maxMiniDebugBytes = 256 << 20
	maxDictionary     = 16 << 20
	maxXZIndexBytes   = 64 << 10
	xzHeaderBytes     = 12
	xzFooterBytes     = 12
)

var errMalformedXZ = errors.New("malformed xz")

// MiniDebugInfo unpacks the ELF file in .gnu_debugdata, which holds the symbols that stripping
// removed. It returns no reader if there is none.
//
// xz.Reader would allocate whatever dictionary a block asks for, up to 4 GiB, and cannot tell the
// size beforehand. So the blocks are found through the stream's index and unpacked one by one.
func (f *File) MiniDebugInfo() (contents io.Reader, size int64, err error) {
	section := f.ELF.Section(".gnu_debugdata")
	if section == nil {
		return nil, 0, nil
	}
	blocks, size, err := f.xzBlocks(extent{section.Offset, section.FileSize})
	if err != nil {
		return nil, 0, fmt.Errorf("read .gnu_debugdata of %s: %w", f.Path, err)
	}
	return io.MultiReader(blocks...), size, nil
}

func (f *File) xzBlocks(stream extent) (blocks []io.Reader, size int64, err error) {
	if !f.holds(stream) || stream.size < xzHeaderBytes+xzFooterBytes {
		return nil, 0, errTruncated
	}
	footerAt := stream.offset + stream.size - xzFooterBytes
	footer := f.read(footerAt, xzFooterBytes)
	if len(footer) < xzFooterBytes || string(footer[10:]) != "YZ" {
		return nil, 0, errMalformedXZ
	}
	indexBytes := 4 * (word32(footer[4:]) + 1)
	if indexBytes > maxXZIndexBytes {
		return nil, 0, errMalformedXZ
	}
	index := f.read(footerAt-indexBytes, indexBytes)
	next := func() uint64 {
		number, length := binary.Uvarint(index)
		index = index[max(length, 0):]
		return number
	}
	next() // the byte that marks an index
	at := stream.offset + xzHeaderBytes
	for range next() {
		packed, unpacked := next(), next()
		if packed == 0 || !f.holds(extent{at, packed}) {
			return nil, 0, errMalformedXZ
		}
		if unpacked > uint64(maxMiniDebugBytes-size) {
			return nil, 0, fmt.Errorf("it unpacks to more than %d bytes", maxMiniDebugBytes)
		}
		blocks = append(blocks, &xzBlock{packed: io.NewSectionReader(f, int64(at), int64(packed)), size: int64(unpacked)})
		size += int64(unpacked)
		at += (packed + 3) &^ 3
	}
	return blocks, size, nil
}

// xzBlock allocates its dictionary when it is first read.
type xzBlock struct {
	packed   io.Reader
	size     int64
	unpacked io.Reader
}

func (b *xzBlock) Read(p []byte) (int, error) {
	if b.unpacked == nil {
		packed := bufio.NewReader(b.packed)
		headerWords, err := packed.ReadByte()
		if err == nil {
			_, err = packed.Discard(4*int(headerWords) + 3)
		}
		if err != nil {
			return 0, errTruncated
		}
		unpacked, err := lzma.Reader2Config{DictCap: int(max(min(b.size, maxDictionary), lzma.MinDictCap))}.NewReader2(packed)
		if err != nil {
			return 0, err
		}
		b.unpacked = io.LimitReader(unpacked, b.size)
	}
	return b.unpacked.Read(p)
}
