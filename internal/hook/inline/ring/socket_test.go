package ring

import (
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestRingThatIsSentLateKeepsItsPlace(t *testing.T) {
	check := func(errs ...error) {
		t.Helper()
		if err := errors.Join(errs...); err != nil {
			t.Fatal(err)
		}
	}
	s, err := NewServer(Config{Segments: 2, Report: &checker{T: t}, Wake: func() {}})
	check(err)
	defer s.Close()
	_, err = s.Listen(nil)
	check(err)
	listeners := slices.Collect(maps.Values(s.listeners))
	listener := listeners[slices.IndexFunc(listeners, func(l *listener) bool { return l.directory == nil })].fd
	connect := func() int {
		socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET, 0)
		check(err, unix.Connect(socket, &unix.SockaddrUnix{Name: "@" + s.formatName()}))
		return socket
	}
	send := func(socket int, segments int64) {
		file, err := unix.MemfdCreate("ring", unix.MFD_ALLOW_SEALING)
		check(err, unix.Ftruncate(file, headerBytes+segments*SegmentBytes))
		_, err = unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
		check(err, unix.Sendmsg(socket, binary.NativeEndian.AppendUint64(nil, s.Token), unix.UnixRights(file), nil, 0), unix.Close(file), unix.Close(socket))
	}

	first := connect()
	s.acceptFrom(listener)
	send(first, 1)
	send(connect(), 2)
	s.acceptFrom(listener)
	s.accept()
	var segments []int
	for _, r := range s.rings[os.Getpid()] {
		segments = append(segments, len(r.consumed))
	}
	if !slices.Equal(segments, []int{1, 2}) || len(s.waiting) != 0 {
		t.Errorf("the rings have %v segments, and %d connections wait", segments, len(s.waiting))
	}
}
