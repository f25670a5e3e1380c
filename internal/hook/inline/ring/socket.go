package ring

import (
	"encoding/binary"
	"errors"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// backlog limits the rings that wait to be accepted, and the connections that have yet to send theirs.
// Each counts against its user's limit on descriptors in flight, which is often 1,024.
const backlog = 512

// connection is an accepted socket, and the process at its other end.
type connection struct {
	fd, pid int
	peerErr error
}

func (s *Server) watch(fd int) error {
	return unix.EpollCtl(s.poller, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)})
}

// discard closes a descriptor on another goroutine. Anybody can send us one whose close blocks.
func (s *Server) discard(fd int) {
	unix.EpollCtl(s.poller, unix.EPOLL_CTL_DEL, fd, nil) // fails if it was never watched
	s.discarded <- fd
}

// accept takes in the rings that have been sent so far.
func (s *Server) accept() {
	var ready [64]unix.EpollEvent
	// It does not wait, and is raw for the reason in package cputime. After EINTR, the next call finds them.
	count, _, _ := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.poller), uintptr(unsafe.Pointer(&ready)), uintptr(len(ready)), 0, 0, 0)
	for _, event := range ready[:max(int(count), 0)] {
		if i := slices.IndexFunc(s.waiting, func(c connection) bool { return c.fd == int(event.Fd) }); i < 0 {
			s.acceptFrom(int(event.Fd))
		} else if s.receive(s.waiting[i], s.waiting[:i]) {
			s.discard(s.waiting[i].fd)
			s.waiting = slices.Delete(s.waiting, i, i+1)
		}
	}
}

func (s *Server) acceptFrom(listener int) {
	for range backlog {
		fd, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if err != nil {
			return
		}
		s.accepted++
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		c := connection{fd: fd, peerErr: err}
		if err == nil {
			c.pid = int(peer.Pid)
		}
		if s.receive(c, s.waiting) || s.watch(fd) != nil {
			s.discard(fd)
			continue
		}
		if s.waiting = append(s.waiting, c); len(s.waiting) > backlog {
			s.discard(s.waiting[0].fd)
			s.waiting = s.waiting[1:]
		}
	}
	s.config.Report.Drop(dropRefused, 1)
	s.config.Report.Warn("backlog", "processes started faster than their rings were accepted, as when allocprof is stopped: those that have ended may be missing")
}

// receive returns false if nothing has been sent yet. It takes a descriptor only from one who has the token.
func (s *Server) receive(c connection, earlier []connection) (done bool) {
	var token [8]byte
	n, _, err := unix.Recvfrom(c.fd, token[:], unix.MSG_PEEK)
	if err != nil || n != len(token) || binary.NativeEndian.Uint64(token[:]) != s.Token {
		return err != unix.EAGAIN
	}
	// The ring from before an exec must come first, though it was sent after its connection was accepted.
	for _, other := range earlier {
		if other.pid == c.pid {
			s.receive(other, nil) // its end is still to be read, which discards it
		}
	}
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err = unix.Recvmsg(c.fd, token[:], control, unix.MSG_CMSG_CLOEXEC)
	messages, _ := unix.ParseSocketControlMessage(control[:n]) // none, if it is malformed
	var sent []int
	if len(messages) == 1 {
		sent, _ = unix.ParseUnixRights(&messages[0])
	}
	if err = errors.Join(err, c.peerErr); err == nil && len(sent) != 1 {
		err = errors.New("no descriptor came")
	}
	if err == nil && c.pid > 0 { // else it is outside our PID namespace
		err = s.add(c.pid, sent[0])
	}
	if err != nil {
		s.config.Report.Drop(dropRefused, 1)
		s.config.Report.Warn("refused "+err.Error(), "a process is not profiled, as its ring was refused", "reason", err)
	}
	for _, fd := range sent {
		s.discard(fd)
	}
	return true
}
