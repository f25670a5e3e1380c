package recipe

import (
	"bytes"
	"encoding/binary"
)

// Output is what a recipe has output and is not read yet. It comes from the process, and may end anywhere.
type Output []byte

// Word takes what Emit or JumpIfSeen output.
func (o *Output) Word() (word uint64, ok bool) {
	if len(*o) < 8 {
		*o = nil
		return 0, false
	}
	word, *o = binary.LittleEndian.Uint64(*o), (*o)[8:]
	return word, true
}

// Bytes takes what Copy output.
func (o *Output) Bytes() (data []byte, ok bool) {
	length, ok := o.Word()
	if !ok || length > uint64(len(*o))&^7 {
		*o = nil
		return nil, false
	}
	data, *o = (*o)[:length], (*o)[(length+7)&^7:]
	return data, true
}

var separatorBytes = binary.LittleEndian.AppendUint64(nil, separator)

// Next takes the part of the next recipe from the output of an assembled program.
func (o *Output) Next() Output {
	if word, _ := o.Word(); word != separator {
		*o = nil
	}
	end := bytes.Index(*o, separatorBytes)
	if end < 0 {
		end = len(*o)
	}
	part := (*o)[:end]
	*o = (*o)[end:]
	return part
}
