package launch

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/allocprof/allocprof/internal/process/sigstate"
)

// The command is started by way of a second allocprof, the stub. It forks a sibling, which waits
// until it is traced and then execs. Asking to be traced after giving up root would make the kernel
// ignore the command's setuid bit. And an exec keeps ru_maxrss, so without the fork the command's
// peak RSS would be at least allocprof's.
const stubName = "allocprof-launch"

// stubEnv disables preemption signals in the stub: if SIGURG is blocked, one would stay pending in
// the command.
var stubEnv = []string{"GODEBUG=asyncpreemptoff=1"}

// stubArgFormat is the stub's only argument: the descriptor of its socket, then the signals that the
// command ignores and blocks. The stub applies those first, so that it does not die of one.
const stubArgFormat = "%d,%x,%x"

// order tells the stub what to exec.
type order struct {
	Path      []byte
	Args, Env [][]byte // not strings, which JSON would force into UTF-8
}

// The stub runs in init, which is on the main thread, whose signal mask the fork inherits.
func init() {
	if len(os.Args) == 2 && os.Args[0] == stubName {
		runStub()
	}
}

func runStub() {
	var o order
	var fd uintptr
	var signals sigstate.State
	_, err := fmt.Sscanf(os.Args[1], stubArgFormat, &fd, &signals.Ignored, &signals.Blocked)
	if err == nil {
		err = signals.Apply()
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "allocprof: prepare the command's signals: %v\n", err)
		os.Exit(126)
	}
	socket := os.NewFile(fd, "order")
	if json.NewDecoder(socket).Decode(&o) != nil {
		os.Exit(1) // allocprof gave up, and has said why
	}
	pid, err := startSibling(fd, o)
	if err != nil {
		fmt.Fprint(os.Stderr, formatExecError(o.Path, err))
		os.Exit(126)
	}
	binary.Write(socket, binary.NativeEndian, int32(pid)) // if this fails, the sibling reads the end of the socket
	os.Exit(0)
}

func formatExecError(path []byte, err error) string {
	if errors.Is(err, syscall.ENOEXEC) {
		err = fmt.Errorf("%w: a script needs a #! line", err)
	}
	return fmt.Sprintf("allocprof: run %s: %v\n", path, err)
}

// execPlan is all that the forked sibling needs, since it cannot allocate.
type execPlan struct {
	socket    uintptr
	path      *byte
	args, env []*byte
	// errorMessages is indexed by errno.
	errorMessages [256]string
	startByte     byte
}

// startSibling forks a child of allocprof that execs the order once it has read a byte from socket.
func startSibling(socket uintptr, o order) (pid int, err error) {
	plan := &execPlan{socket: socket}
	var pathErr, argsErr, envErr error
	plan.path, pathErr = syscall.BytePtrFromString(string(o.Path))
	plan.args, argsErr = syscall.SlicePtrFromStrings(convert[string](o.Args))
	plan.env, envErr = syscall.SlicePtrFromStrings(convert[string](o.Env))
	if err := errors.Join(pathErr, argsErr, envErr); err != nil {
		return 0, err
	}
	for errno := range plan.errorMessages {
		plan.errorMessages[errno] = formatExecError(o.Path, syscall.Errno(errno))
	}
	syscall.CloseOnExec(int(socket))
	// This fails, but first restores the RLIMIT_NOFILE that the Go runtime has raised.
	syscall.Exec("", nil, nil)
	result, errno := forkAndExec(plan)
	runtime.KeepAlive(plan)
	if errno != 0 {
		return 0, os.NewSyscallError("clone", errno)
	}
	return int(result), nil
}

// forkAndExec returns only in the caller. The child has no other thread, so it must not enter the Go runtime.
//
//go:nosplit
//go:norace
func forkAndExec(plan *execPlan) (pid uintptr, errno syscall.Errno) {
	pid, _, errno = syscall.RawSyscall(syscall.SYS_CLONE, syscall.CLONE_PARENT|uintptr(syscall.SIGCHLD), 0, 0)
	if pid != 0 {
		return pid, errno
	}
	var count uintptr
	for errno = syscall.EINTR; errno == syscall.EINTR; {
		count, _, errno = syscall.RawSyscall(syscall.SYS_READ, plan.socket, uintptr(unsafe.Pointer(&plan.startByte)), 1)
	}
	if count == 1 {
		_, _, errno = syscall.RawSyscall(syscall.SYS_EXECVE, uintptr(unsafe.Pointer(plan.path)), uintptr(unsafe.Pointer(&plan.args[0])), uintptr(unsafe.Pointer(&plan.env[0])))
		message := plan.errorMessages[uint8(errno)]
		syscall.RawSyscall(syscall.SYS_WRITE, uintptr(syscall.Stderr), uintptr(unsafe.Pointer(unsafe.StringData(message))), uintptr(len(message)))
	}
	for {
		syscall.RawSyscall(syscall.SYS_EXIT_GROUP, 126, 0, 0)
	}
}

func convert[To, From string | []byte](from []From) []To {
	to := make([]To, len(from))
	for i := range from {
		to[i] = To(from[i])
	}
	return to
}
