package inline

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/allocprof/allocprof/internal/process/proc"
)

const wordBytes = 8

var byteOrder = binary.LittleEndian

// memory is one address space. After an exec or an exit every access gives proc.ErrGone.
type memory struct{ file *os.File }

func openMemory(p *proc.Process) (memory, error) {
	file, err := p.OpenFile("mem", os.O_RDWR)
	if errors.Is(err, os.ErrPermission) {
		err = fmt.Errorf("%w: %s", err, proc.Grant("CAP_SYS_PTRACE and CAP_DAC_OVERRIDE"))
	}
	return memory{file}, err
}

func (m memory) read(addr uint64, size int) ([]byte, error) {
	data := make([]byte, size)
	_, err := m.file.ReadAt(data, int64(addr))
	return data, goneIfEmpty(err)
}

func (m memory) words(addr uint64, count int) ([]uint64, error) {
	data, err := m.read(addr, count*wordBytes)
	words := make([]uint64, count)
	binary.Decode(data, byteOrder, words)
	return words, err
}

func (m memory) write(addr uint64, data []byte) error {
	_, err := m.file.WriteAt(data, int64(addr))
	return goneIfEmpty(err)
}

func goneIfEmpty(err error) error {
	if err == io.EOF || errors.Is(err, io.ErrUnexpectedEOF) {
		return proc.ErrGone
	}
	return err
}

func (m memory) holds(addr uint64, data []byte) bool {
	found, err := m.read(addr, len(data))
	return err == nil && bytes.Equal(found, data)
}
