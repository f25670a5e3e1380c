package ring

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// wakeOnConnections has a new program heard of at once, so that it soon has its recipe. Closing the file ends it.
func wakeOnConnections(poller int, wake func()) (*os.File, error) {
	const pause = 10 * time.Millisecond // for a build, which starts programs all the time
	if err := unix.SetNonblock(poller, true); err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(poller), "ring poller")
	conn, err := file.SyscallConn()
	if err == nil {
		go conn.Read(func(uintptr) (done bool) {
			wake()
			time.Sleep(pause)
			return false
		})
	}
	return file, err
}
