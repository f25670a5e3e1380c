package ring

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// A process tries an abstract socket, which reaches one network namespace, and then a socket file in one
// of socketDirectories. src/connect.h has its side.

const (
	namePrefix = "allocprof."
	// overflowUID is how a user namespace shows every user that it does not map.
	overflowUID = 65534
	noUID       = 1<<32 - 1
)

var socketDirectories = []string{"dev/shm", "tmp"}

// fileID identifies a namespace or a directory.
type fileID struct{ device, inode uint64 }

func identifyFile(file *os.File) (fileID, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(file.Fd()), &stat)
	return fileID{stat.Dev, stat.Ino}, err
}

// listener is the socket in one network namespace or directory.
type listener struct {
	fd    int
	users int
	// directory is nil for an abstract socket.
	directory  *socketDirectory
	socketFile uint64
}

// Address is what a process must know of an Endpoint.
type Address struct {
	// OwnerUID is the user that it may trust behind the abstract socket, as its user namespace shows it.
	OwnerUID uint64
	// SocketFile is the secret name of the socket file, or 0 if there is none. Its lowest bit is an
	// index of socketDirectories. It differs between directories, since every process there learns it.
	SocketFile uint64
}

// Endpoint is the sockets by which a process and its children reach the server.
type Endpoint struct {
	Address

	server    *Server
	listeners []fileID
}

// Listen makes the server reachable for a process and its children until the Endpoint is closed. p is
// nil for allocprof's own namespaces. It fails only if no socket can serve the process.
func (s *Server) Listen(p *proc.Process) (*Endpoint, error) {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		return nil, err
	}
	defer self.Close()
	if p == nil {
		p = self
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listeners == nil {
		return nil, errors.New("the server is closed")
	}
	e := &Endpoint{Address: Address{OwnerUID: noUID}, server: s}
	abstractErr := e.listenInNetwork(p, self)
	// A socket file keeps its mount busy, so the process's own mounts are used only as a last resort.
	pathErr := e.listenInFileSystem(p, abstractErr != nil)
	if abstractErr != nil && pathErr != nil {
		return nil, p.OrGone(fmt.Errorf("no socket reaches it: %w; %w", abstractErr, pathErr))
	}
	s.wake()
	return e, nil
}

// Close removes the sockets that no other process uses. They would keep a container's network and mounts alive.
func (e *Endpoint) Close() {
	s := e.server
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range e.listeners {
		l := s.listeners[id]
		if l == nil { // the server is closed
			continue
		}
		l.users--
		if l.users == 0 {
			delete(s.listeners, id)
			s.closeListener(l)
		}
	}
	e.listeners = nil
}

func (s *Server) closeListener(l *listener) {
	s.acceptFrom(l.fd)
	if l.directory != nil {
		l.directory.remove()
	}
	unix.EpollCtl(s.poller, unix.EPOLL_CTL_DEL, l.fd, nil) // fails if it was never watched
	if l.directory == nil && s.closing {
		unix.Close(l.fd) // a new process must be refused at once
	} else {
		s.discard(l.fd)
	}
}

// useListener opens the listener unless it exists. A permanent one stays until the server closes.
func (e *Endpoint) useListener(id fileID, permanent bool, open func() (*listener, error)) error {
	s := e.server
	if s.listeners[id] == nil {
		l, err := open()
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Listen(l.fd, backlog), s.watch(l.fd)); err != nil {
			s.closeListener(l)
			return err
		}
		if permanent {
			l.users++
		}
		s.listeners[id] = l
	}
	s.listeners[id].users++
	e.listeners = append(e.listeners, id)
	return nil
}

func identifyNamespace(p *proc.Process, kind string) (fileID, error) {
	file, err := p.OpenFile("ns/"+kind, os.O_RDONLY)
	if err != nil {
		return fileID{}, err
	}
	defer file.Close()
	return identifyFile(file)
}

// listenInNetwork opens the abstract socket, and sets OwnerUID.
func (e *Endpoint) listenInNetwork(p, self *proc.Process) error {
	id, err := identifyNamespace(self, "net")
	var namespace *os.File // nil for allocprof's own
	if err == nil {        // else the kernel has only one
		file, err := p.OpenFile("ns/net", os.O_RDONLY)
		if err != nil {
			return err
		}
		defer file.Close()
		ownID := id
		if id, err = identifyFile(file); err != nil {
			return err
		}
		if id != ownID {
			namespace = file
		}
	}
	uid, isMapped := translateOwnUID(p, self)
	if isMapped || namespace != nil && ownsNamespace(p, namespace) {
		e.OwnerUID = uid
	} else {
		return errors.New("its user namespace does not tell allocprof's user from the others in its network namespace")
	}
	return e.useListener(id, namespace == nil, func() (*listener, error) {
		fd, err := createSocket(namespace)
		if err != nil {
			return nil, fmt.Errorf("enter its network namespace: %w", err)
		}
		if err := unix.Bind(fd, &unix.SockaddrUnix{Name: "@" + e.server.formatName()}); err != nil {
			unix.Close(fd)
			return nil, fmt.Errorf("bind an abstract socket: %w", err)
		}
		return &listener{fd: fd}, nil
	})
}

func (s *Server) formatName() string { return fmt.Sprintf("%s%016x", namePrefix, s.Socket) }

// translateOwnUID returns allocprof's user ID as the process sees it.
func translateOwnUID(p, self *proc.Process) (uid uint64, isMapped bool) {
	uid = uint64(os.Geteuid())
	ownID, _ := identifyNamespace(self, "user") // a kernel may have only one
	if id, _ := identifyNamespace(p, "user"); id == ownID {
		return uid, true
	}
	ranges, _ := p.ReadFile("uid_map") // empty if the process has exited
	for line := range strings.Lines(string(ranges)) {
		var inside, outside, count uint64
		if _, err := fmt.Sscan(line, &inside, &outside, &count); err == nil && uid-outside < count {
			return inside + uid - outside, true
		}
	}
	return overflowUID, false
}

// ownsNamespace reports whether the process's user namespace owns the given one. An unmapped user
// can then bind a name there only by entering it, which needs privileges over the process.
func ownsNamespace(p *proc.Process, namespace *os.File) bool {
	fd, err := unix.IoctlRetInt(int(namespace.Fd()), unix.NS_GET_USERNS)
	if err != nil {
		return false
	}
	owner := os.NewFile(uintptr(fd), "user namespace")
	defer owner.Close()
	ownerID, ownerErr := identifyFile(owner)
	id, err := identifyNamespace(p, "user")
	return ownerErr == nil && err == nil && ownerID == id
}

// createSocket creates a socket in a network namespace, or in allocprof's own if that is nil.
func createSocket(namespace *os.File) (fd int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		if namespace != nil {
			runtime.LockOSThread() // never unlocked, so that the thread ends with the goroutine
			if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
				return
			}
		}
		fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	}()
	<-done
	return fd, err
}

// listenInFileSystem opens a socket in the first of the process's socketDirectories that is writable.
// Unless allowsForeign is set, it must be one that allocprof has at the same path.
func (e *Endpoint) listenInFileSystem(p *proc.Process, allowsForeign bool) error {
	root, err := p.OpenFile("root", unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer root.Close()
	var failures []string
	for index, path := range socketDirectories {
		err := e.listenInDirectory(root, index, allowsForeign)
		if err == nil {
			return nil
		}
		failures = append(failures, fmt.Sprintf("in its /%s: %v", path, err))
	}
	return errors.New("create a socket " + strings.Join(failures, ", and "))
}

func (e *Endpoint) listenInDirectory(root *os.File, index int, allowsForeign bool) error {
	path := socketDirectories[index]
	parent, err := openDirectory(root, path)
	if err != nil {
		return err
	}
	defer parent.Close()
	id, err := identifyFile(parent)
	if err != nil {
		return err
	}
	ownParent, isOwn := openOwnDirectory(path, id)
	if isOwn {
		defer ownParent.Close()
		parent = ownParent // in another mount namespace, the process has its own mount of it
	} else if !allowsForeign {
		return errors.New("allocprof does not share that directory")
	}
	if l := e.server.listeners[id]; l != nil && l.socketFile&1 != uint64(index) {
		return errors.New("another process has that directory at another path")
	}
	err = e.useListener(id, isOwn, func() (*listener, error) {
		fd, err := createSocket(nil)
		if err != nil {
			return nil, err
		}
		socketFile := rand.Uint64()&^1 | 2 | uint64(index)
		directory, err := bindInDirectory(fd, parent, e.server.formatName(), fmt.Sprintf("%016x", socketFile))
		if err != nil {
			unix.Close(fd)
			return nil, err
		}
		if isOwn { // a command's descendants inherit only this address
			directory.startHeartbeat()
		}
		return &listener{fd: fd, directory: directory, socketFile: socketFile}, nil
	})
	if err == nil {
		e.SocketFile = e.server.listeners[id].socketFile
	}
	return err
}

// openOwnDirectory opens a path below allocprof's own root, if it is the directory expectedID.
func openOwnDirectory(path string, expectedID fileID) (*os.File, bool) {
	directory, err := os.OpenFile("/"+path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, false
	}
	if id, err := identifyFile(directory); err != nil || id != expectedID {
		directory.Close()
		return nil, false
	}
	return directory, true
}
