// Package preflight checks what the kernel and the privileges allow, and prints the remedy for what they do not.
package preflight

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/hook/pages"
	"github.com/allocprof/allocprof/internal/hook/uprobe"
	"github.com/allocprof/allocprof/loader"
)

// Checklist prints findings, and remembers whether any is fatal.
type Checklist struct{ Failed bool }

func (c *Checklist) line(verdict, topic, text string) {
	c.Failed = c.Failed || verdict == "FAIL"
	fmt.Printf("%-4s  %-12s %s\n", verdict, topic, human.Text(text))
}

func (c *Checklist) must(topic, text string, err error) bool {
	if err != nil {
		c.line("FAIL", topic, err.Error())
	} else {
		c.line("ok", topic, text)
	}
	return err == nil
}

// Process prints how a process would be profiled, or err.
func (c *Checklist) Process(description string, notes []string, err error) {
	c.must("process", description, err)
	for _, note := range notes {
		c.line("note", "process", note)
	}
}

// Unprivileged prints what is left where Host has failed.
func (c *Checklist) Unprivileged() {
	c.line("note", "command", "allocprof -- COMMAND works without any of this, but gives no account of RSS")
}

// Pages prints what the page sampler sees. none is why it does not run, and blind why it sees only faults.
func (c *Checklist) Pages(none string, blind error) {
	switch {
	case none != "":
		c.line("note", "pages", "there is no account of RSS: "+none)
		return
	case blind != nil:
		c.line("note", "pages", pages.Blind+": "+blind.Error())
	default:
		c.line("ok", "pages", "faults, huge pages, populated and locked memory, and mremap are seen")
	}
	c.line("note", "pages", "pages that khugepaged, MADV_COLLAPSE or UFFDIO_COPY adds are [unexplained]")
}

// Host reports whether profiling works here. forced is the mechanism that was asked for, if any, and
// start starts a profiler and returns its costs.
func (c *Checklist) Host(forced loader.Mechanism, start func() (loader.Traps[time.Duration], error)) bool {
	var name unix.Utsname
	err := unix.Uname(&name)
	c.must("kernel", "Linux "+unix.ByteSliceToString(name.Release[:])+" on "+unix.ByteSliceToString(name.Machine[:]), err)
	c.capabilities()
	mechanisms, err := loader.Mechanisms()
	if !c.must("uprobes", "attach by "+strings.Trim(fmt.Sprint(mechanisms), "[]"), err) {
		return false
	}
	note := uprobe.KernelNote()
	if note != "" {
		c.line("note", "uprobes", note)
	} else if mechanisms[0] != loader.Session {
		c.line("note", "uprobes", "every allocation pays for a return probe; from Linux 6.13 only a sampled one does")
	}
	prices, err := start()
	if !c.must("BPF", "the programs load, and a probe on allocprof itself fires", err) {
		return false
	}
	pair := 2 * prices.Emulated
	if note != "" {
		pair += prices.Exits
	} else if cmp.Or(forced, mechanisms[0]) != loader.Session {
		pair += prices.Returns
	}
	c.line("ok", "cost", fmt.Sprintf("a trap takes %v here: uprobes cost 1%% of a core at %s malloc/free pairs a second", prices.Emulated, human.Count(0.01/pair.Seconds())))
	if scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); strings.TrimSpace(string(scope)) == "3" {
		c.line("note", "ptrace", "kernel.yama.ptrace_scope is 3, so only -p and -all with uprobes can work")
	}
	return true
}

func (c *Checklist) capabilities() {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	if err != nil {
		c.line("note", "privileges", "they cannot be read: "+err.Error())
		return
	}
	remedy := "run with sudo, or grant it"
	if os.Geteuid() == 0 {
		remedy = "grant it"
	}
	has := func(capability int) bool { return sets[capability/32].Effective&(1<<(capability%32)) != 0 }
	missing := 0
	for _, need := range []struct {
		held      bool
		name, use string
	}{
		{has(unix.CAP_BPF) || has(unix.CAP_SYS_ADMIN), "CAP_BPF", "to load the programs"},
		{has(unix.CAP_PERFMON) || has(unix.CAP_SYS_ADMIN), "CAP_PERFMON", "to place probes"},
		{has(unix.CAP_SYS_PTRACE), "CAP_SYS_PTRACE", "for other users' processes"},
		{has(unix.CAP_DAC_READ_SEARCH) || has(unix.CAP_DAC_OVERRIDE), "CAP_DAC_READ_SEARCH", "for other users' files"},
		{has(unix.CAP_DAC_OVERRIDE), "CAP_DAC_OVERRIDE", "for the inline hook in other users' processes"},
		{has(unix.CAP_CHECKPOINT_RESTORE) || has(unix.CAP_SYS_ADMIN), "CAP_CHECKPOINT_RESTORE", "for deleted and upgraded libraries"},
		{has(unix.CAP_KILL), "CAP_KILL", "to protect a process that copies its probed code"},
		{has(unix.CAP_SYS_ADMIN), "CAP_SYS_ADMIN", "before Linux 6.10, and where kernel.perf_event_paranoid is above 2"},
	} {
		if !need.held {
			missing++
			c.line("note", "privileges", fmt.Sprintf("%s is needed %s: %s", need.name, need.use, remedy))
		}
	}
	if missing == 0 {
		c.line("ok", "privileges", "all that allocprof can use")
	}
}
