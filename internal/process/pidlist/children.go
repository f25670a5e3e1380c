package pidlist

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// ChildrenWarning says how to include the children that parents have already, or is "" if they have
// none. Only children that start later are followed.
func ChildrenWarning(parents []int) string {
	const maxListed = 16
	children, _ := proc.ChildrenOf(parents) // only for advice; without /proc the attach fails and says so
	children = slices.DeleteFunc(children, func(pid int) bool {
		return slices.Contains(parents, pid) || pid == os.Getpid() || pid == os.Getppid() // as sudo is
	})
	if len(children) == 0 {
		return ""
	}
	subject, count, more := "the process has", "a child already, which is", joinPIDs(children)
	if len(parents) > 1 {
		subject = "the processes have"
	}
	if len(children) > 1 {
		count = fmt.Sprintf("%d children already, which are", len(children))
	}
	if len(children) > maxListed {
		more = fmt.Sprintf("$(pgrep -d, -P %s)", joinPIDs(parents))
	}
	return fmt.Sprintf("%s %s not profiled: to include all, use -p %s,%s, or give -p the program's name", subject, count, joinPIDs(parents), more)
}

func joinPIDs(pids []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(pids), "[]"), " ", ",")
}
