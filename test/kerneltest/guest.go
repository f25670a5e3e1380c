package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// guest is one boot of a kernel.
type guest struct {
	kernel
	top, work string
	suites    []suite
	timeout   time.Duration
	options
}

// options is how the flags change a guest.
type options struct {
	cpuCount int
	// countsInstructions makes the guest's clock advance by one nanosecond for each instruction.
	countsInstructions bool
	// binary replaces the allocprof that would be built.
	binary string
}

// test boots the guest and judges what it prints. The whole of that stays in build/kernels.
func (g *guest) test(ctx context.Context, image, initramfs string) (summary string, err error) {
	logPath := g.cached(g.name() + ".log")
	log, err := os.Create(logPath)
	if err != nil {
		return "", err
	}
	defer log.Close()
	fmt.Printf("booting %s; its console is in %s\n", g.name(), logPath)
	var console bytes.Buffer
	err = g.boot(ctx, image, initramfs, io.MultiWriter(log, &console))
	printed := strings.ReplaceAll(console.String(), "\r", "")
	if err == nil {
		summary, err = judge(printed, strings.Join(g.mechanisms, " "), g.suites)
	}
	if err != nil {
		fmt.Print(printed)
	}
	for _, result := range resultLine.FindAllStringSubmatch(printed, -1) {
		fmt.Printf("%s: %s\n", g.name(), result[1])
	}
	return summary, err
}

func (g *guest) boot(ctx context.Context, image, initramfs string, console io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, g.timeout)
	defer cancel()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "host"), os.NewFile(uintptr(pair[1]), "guest")
	defer ours.Close()
	defer theirs.Close()
	go g.serveCompiler(ctx, ours)

	qemu := g.qemu(ctx, image, g.kvmWorks(ctx, image), "-initrd", initramfs,
		"-chardev", "socket,id=compiler,fd=3", "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=compiler")
	qemu.ExtraFiles, qemu.Stdout, qemu.Stderr = []*os.File{theirs}, console, console
	return errors.Join(qemu.Run(), ctx.Err())
}

// kvmWorks boots as far as the panic for want of a root: under some hypervisors /dev/kvm opens, but
// its guests hang.
func (g *guest) kvmWorks(ctx context.Context, image string) bool {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	return g.arch == runtime.GOARCH && !g.countsInstructions && g.qemu(ctx, image, true).Run() == nil
}

func (g *guest) qemu(ctx context.Context, image string, kvm bool, more ...string) *exec.Cmd {
	arch := architectures[g.arch]
	accelerator, cpu := arch.emulator, arch.emulatedCPU
	if kvm {
		accelerator, cpu = "kvm", "host"
	}
	const (
		forSpeed        = " quiet mitigations=off cryptomgr.notests init_on_alloc=0 rcupdate.rcu_expedited=1"
		stopAtAnyDefect = " panic=-1 oops=panic panic_on_warn=1"
		// The tests that change the whole machine require the first, and enable balancing themselves.
		forGuestTests = " kerneltest.guest numa_balancing=disable"
	)
	commandLine := "console=" + arch.console + " no_timer_check" + forSpeed + stopAtAnyDefect + forGuestTests
	if g.countsInstructions {
		commandLine += " kerneltest.icount"
		more = append(more, "-icount", "shift=0")
	}
	more = append(more, g.describeNUMANodes()...)
	cmd := exec.CommandContext(ctx, "nice", append([]string{
		"qemu-system-" + arch.machine, "-machine", arch.board, "-accel", accelerator, "-cpu", cpu, "-smp", fmt.Sprintf("%d,sockets=%[1]d", g.cpuCount), "-m", "2G",
		"-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot", "-kernel", image, "-append", commandLine,
	}, more...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// describeNUMANodes returns the QEMU arguments that divide the CPUs and the memory between two nodes.
func (g *guest) describeNUMANodes() (args []string) {
	if g.cpuCount < 2 {
		return nil
	}
	for node, cpus := range [][2]int{{0, g.cpuCount/2 - 1}, {g.cpuCount / 2, g.cpuCount - 1}} {
		args = append(args,
			"-object", fmt.Sprintf("memory-backend-ram,id=memory%d,size=1G", node),
			"-numa", fmt.Sprintf("node,memdev=memory%d,cpus=%d-%d", node, cpus[0], cpus[1]))
	}
	return args
}
