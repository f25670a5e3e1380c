// Package pidlist resolves the PIDs and names that a user gives.
package pidlist

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// ErrNotPID marks a number that no process can have.
var ErrNotPID = errors.New("not a PID")

// List is the value of -p: PIDs and names.
type List []string

func (l *List) String() string { return strings.Join(*l, ",") }

// Set takes commas between names, and also white space between PIDs, as pidof and pgrep print them.
func (l *List) Set(text string) error {
	before := len(*l)
	for item := range strings.SplitSeq(text, ",") {
		if strings.Trim(item, "0123456789 \t\r\n") == "" {
			*l = append(*l, strings.Fields(item)...)
		} else {
			*l = append(*l, strings.TrimSpace(item))
		}
	}
	if len(*l) == before {
		return errors.New("give a PID or a process's name")
	}
	return nil
}

// PIDs returns the PIDs, and those of every process that has one of the names.
func (l List) PIDs() (pids []int, err error) {
	for _, item := range l {
		if pid, err := strconv.Atoi(item); err == nil && (pid < 1 || pid > math.MaxInt32) {
			return nil, fmt.Errorf("%s is %w: find the process's with ps", item, ErrNotPID)
		} else if err == nil {
			pids = append(pids, pid)
			continue
		}
		named, err := pidsNamed(item)
		if err != nil {
			return nil, err
		}
		pids = append(pids, named...)
	}
	slices.Sort(pids)
	return slices.Compact(pids), nil
}

func pidsNamed(name string) (pids []int, err error) {
	all, err := proc.PIDs()
	if err != nil {
		return nil, fmt.Errorf("list processes: %w", err)
	}
	for _, pid := range all {
		p, err := proc.Open(pid)
		if err != nil {
			continue
		}
		executable := p.Executable()
		if _, err := p.LiveThread(); err == nil && pid != os.Getpid() &&
			(p.Comm() == name || executable == name || filepath.Base(executable) == name) {
			pids = append(pids, pid)
		}
		p.Close()
	}
	if len(pids) == 0 {
		return nil, fmt.Errorf("attach to %q: no such process: give a PID, or a name as `ps -e` shows it", name)
	}
	return pids, nil
}
