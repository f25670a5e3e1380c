package debuginfod

import (
	"debug/elf"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// image is the smallest ELF file with a build ID of 4 bytes.
func image(buildID string) []byte {
	header := elf.Header64{Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var data []byte
	for _, part := range []any{header, elf.Prog64{Type: uint32(elf.PT_NOTE), Off: 120, Filesz: 20}, []uint32{4, 4, 3}, []byte("GNU\x00")} {
		data, _ = binary.Append(data, binary.LittleEndian, part)
	}
	data, _ = hex.AppendDecode(data, []byte(buildID))
	return data
}

func clientOf(t *testing.T, handler http.HandlerFunc) *Client {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return NewClient([]string{server.URL}, t.TempDir())
}

func TestBadServersLeaveNothingBehind(t *testing.T) {
	const id = "aaaaaaaa"
	for want, handler := range map[string]http.HandlerFunc{
		"another build ID": func(w http.ResponseWriter, _ *http.Request) { w.Write(image("bbbbbbbb")) },
		"not an ELF file":  func(w http.ResponseWriter, _ *http.Request) { w.Write([]byte("<html>")) },
		"status 503":       func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(503) },
		"unexpected EOF": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "1000")
			w.Write(image(id))
		},
		"over the limit": func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; {
				_, err = w.Write(image(id))
			}
		},
		"nothing received": func(w http.ResponseWriter, r *http.Request) {
			w.Write(image(id))
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		},
	} {
		c := clientOf(t, handler)
		if c.maxFileBytes = 10000; want == "nothing received" {
			c.stallTimeout = 50 * time.Millisecond
		}
		if _, err := c.Fetch(t.Context(), id); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if left, _ := os.ReadDir(c.dir); len(left) > 0 {
			t.Errorf("%s: left %v", want, left)
		}
	}
}

func TestMissesAreRememberedForAWhile(t *testing.T) {
	const id = "aaaaaaaa"
	var requests atomic.Int32
	c := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		http.NotFound(w, r)
	})
	fetch := func(id string, wantRequests int32) {
		t.Helper()
		if _, err := NewClient(c.urls, c.dir).Fetch(t.Context(), id); !errors.Is(err, ErrNotFound) || requests.Load() != wantRequests {
			t.Errorf("got %v after %d requests, want %d", err, requests.Load(), wantRequests)
		}
	}
	fetch("../not-a-build-id", 0)
	fetch(id, 1)
	fetch(id, 1)
	os.Chtimes(c.missPath(id), time.Time{}, time.Now().Add(-MissLifetime))
	fetch(id, 2)
}

func TestCacheDropsTheLeastRecentlyUsed(t *testing.T) {
	c := clientOf(t, func(w http.ResponseWriter, r *http.Request) { w.Write(image(path.Base(path.Dir(r.URL.Path)))) })
	c.maxCacheBytes = 2 * int64(len(image("aaaaaaaa")))
	for _, id := range []string{"aaaaaaaa", "bbbbbbbb", "aaaaaaaa", "cccccccc"} {
		file, err := c.Fetch(t.Context(), id)
		if err != nil {
			t.Fatal(err)
		}
		file.Close()
		if id == "bbbbbbbb" { // file times are coarse
			os.Chtimes(c.filePath("aaaaaaaa"), time.Time{}, time.Now().Add(-2*time.Hour))
			os.Chtimes(c.filePath(id), time.Time{}, time.Now().Add(-time.Hour))
		}
	}
	for id, want := range map[string]bool{"aaaaaaaa": true, "bbbbbbbb": false, "cccccccc": true} {
		if _, err := os.Stat(c.filePath(id)); (err == nil) != want {
			t.Errorf("%s: %v, want it kept: %v", id, err, want)
		}
	}
}
