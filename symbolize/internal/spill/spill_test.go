package spill

import (
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestKeepsAndReleases(t *testing.T) {
	dir := t.TempDir()
	s := NewStore(dir)
	defer s.Close()
	kept, released := s.NewArena(), s.NewArena()
	pieces := map[*io.SectionReader][]byte{}
	for i := range 24 {
		data, arena := bytes.Repeat([]byte{byte(i + 1)}, maxHeapPiece/2+i), []*Arena{kept, released}[i%2]
		piece, err := arena.Keep(bytes.NewReader(data), int64(len(data)))
		if err != nil {
			t.Fatal(err)
		}
		if arena == kept {
			pieces[piece] = data
		}
	}
	if memory, file, _ := s.Use(); memory > MemoryLimit || file == 0 {
		t.Errorf("%d bytes in memory and %d in the file", memory, file)
	}
	if names, _ := os.ReadDir(dir); len(names) > 0 {
		t.Errorf("the scratch file has a name: %v", names)
	}
	released.Release()
	for piece, want := range pieces {
		if got, err := io.ReadAll(piece); err != nil || !bytes.Equal(got, want) {
			t.Errorf("piece %d changed: %v", want[0], err)
		}
	}
	kept.Release()
	var stat unix.Stat_t
	unix.Fstat(int(s.file.Fd()), &stat)
	if memory, file, _ := s.Use(); memory != 0 || file != 0 || stat.Blocks*512 > maxHeapPiece/4 {
		t.Errorf("left: %d bytes of memory, %d of the file, %d blocks", memory, file, stat.Blocks)
	}
}

func TestGreedyArenaLeavesRoom(t *testing.T) {
	for _, size := range []int{1, 4 * maxHeapPiece} {
		s := NewStore("/dev/null/unwritable")
		defer s.Close()
		data := make([]byte, size)
		var err error
		for greedy := s.NewArena(); err == nil; {
			_, err = greedy.Keep(bytes.NewReader(data), int64(size))
		}
		if _, file, _ := s.Use(); !errors.Is(err, ErrFull) || file > maxTmpfsBytes/2 {
			t.Errorf("pieces of %d: %v after %d bytes", size, err, file)
		}
		if _, err := s.NewArena().Keep(bytes.NewReader(data), int64(size)); err != nil {
			t.Errorf("pieces of %d: the next arena: %v", size, err)
		}
	}
}

func TestShortSourceIsAnError(t *testing.T) {
	s := NewStore(t.TempDir())
	defer s.Close()
	for _, size := range []int64{-1, 10, 2 * maxHeapPiece} {
		if _, err := s.NewArena().Keep(strings.NewReader("short"), size); err == nil {
			t.Errorf("kept %d bytes of 5", size)
		}
	}
}
