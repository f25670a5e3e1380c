package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed init.sh
var initScript []byte

// userlandPackages come from the host's release, whose compiler builds the tests' programs.
var userlandPackages = []string{
	"busybox-static", "dash", "util-linux", "libcap-ng0", "libc6", "libstdc++6", "libgcc-s1",
	"libjemalloc2", "libmimalloc2.0", "libatomic1", "libtcmalloc-minimal4", "musl", "musl-dev",
}

// modules are in the order of their dependencies. A kernel may have some built in.
var modules = []string{
	"virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci", "virtio_console", "overlay", "brd",
}

func (g *guest) cached(name string) string { return filepath.Join(g.top, "build/kernels", name) }
func (g *guest) temporary() string         { return filepath.Join(g.work, "t") }

func (g *guest) userland() string {
	return g.cached(fmt.Sprintf("userland-%s-%.4x", g.arch, sha256.Sum256(fmt.Append(nil, userlandPackages))))
}

func (g *guest) fetch(ctx context.Context, folder, suite string, packages ...string) error {
	if _, err := os.Stat(folder); err == nil {
		return nil
	}
	fmt.Printf("fetching %s\n", strings.Join(packages, " "))
	script := filepath.Join(g.top, ".ci/fetch")
	return runTool(exec.CommandContext(ctx, script, append([]string{folder, suite, g.arch}, packages...)...))
}

// prepare returns the paths of the kernel and of an initramfs that runs the suites.
func (g *guest) prepare(ctx context.Context) (image, initramfs string, err error) {
	if err := g.fetch(ctx, g.cached(g.name()), g.suite, g.meta); err != nil {
		return "", "", err
	}
	if err := g.fetch(ctx, g.userland(), "host", userlandPackages...); err != nil {
		return "", "", err
	}
	images, _ := filepath.Glob(filepath.Join(g.cached(g.name()), "boot/vmlinuz-"+g.series+".*"))
	if len(images) != 1 {
		return "", "", fmt.Errorf("%s holds no Linux %s: remove it, and check the package %s", g.cached(g.name()), g.series, g.meta)
	}
	root := filepath.Join(g.work, g.name())
	if err := errors.Join(g.addPrograms(ctx, root), g.addModules(root), g.addScripts(root)); err != nil {
		return "", "", err
	}
	// The kernel unpacks one archive after another.
	initramfs = filepath.Join(g.work, "initramfs")
	const pack = `for root; do cd "$root" && find . ! -path '*/gconv/*' ! -path './usr/include/*' | cpio -o -H newc -R 0:0 --quiet || exit; done >"$0"`
	err = runTool(exec.CommandContext(ctx, "sh", "-c", pack, initramfs, g.userland(), root))
	return images[0], initramfs, err
}

func (g *guest) addPrograms(ctx context.Context, root string) error {
	// Kept between runs, so that Go links only what has changed.
	programs := g.cached("programs-" + g.arch)
	build := func(path string, args ...string) error {
		cmd := exec.CommandContext(ctx, "go", slices.Concat(args[:1], []string{"-o", filepath.Join(programs, path), "-ldflags=-w"}, args[1:])...)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH="+g.arch)
		if err := runTool(cmd); err != nil {
			return err
		}
		data, err := os.ReadFile(filepath.Join(programs, path))
		return errors.Join(err, writeFile(filepath.Join(root, "guest", path), data))
	}
	err := build("kerneltest", "build", "./test/kerneltest")
	if g.binary == "" {
		err = errors.Join(err, build("allocprof", "build", "./cmd/allocprof"))
	} else {
		data, readErr := os.ReadFile(g.binary)
		err = errors.Join(err, readErr, writeFile(filepath.Join(root, "guest/allocprof"), data))
	}
	for _, name := range compilers {
		err = errors.Join(err, os.Symlink("kerneltest", filepath.Join(root, "guest", name)))
	}
	isAdded := map[string]bool{}
	for _, s := range g.suites {
		if isAdded[s.folder] {
			continue
		}
		isAdded[s.folder] = true
		folder := filepath.Join(g.top, s.folder)
		err = errors.Join(err, build(s.binary(), "test", "-c", "-vet=off", "-tags=guest", "./"+s.folder), os.CopyFS(filepath.Join(root, folder), os.DirFS(folder)))
	}
	return err
}

func (s suite) binary() string { return filepath.Base(s.folder) + ".test" }

func (g *guest) addModules(root string) error {
	return filepath.WalkDir(filepath.Join(g.cached(g.name()), "usr/lib/modules"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name, _, isModule := strings.Cut(entry.Name(), ".ko")
		order := slices.Index(modules, name)
		if !isModule || order < 0 {
			return nil
		}
		data, err := os.ReadFile(path)
		return errors.Join(err, writeFile(filepath.Join(root, "modules", fmt.Sprint(order, "-", entry.Name())), data))
	})
}

func (g *guest) addScripts(root string) error {
	script := fmt.Appendf(nil, "export TMPDIR=%s\n", quote(g.temporary()))
	for _, s := range g.suites {
		script = fmt.Appendf(script, "suite %s %s %s\n", quote(filepath.Join(g.top, s.folder)), s.binary(), quote(strings.Join(s.patterns, "|")))
	}
	return errors.Join(
		writeFile(filepath.Join(root, "init"), initScript),
		writeFile(filepath.Join(root, "suites.sh"), script),
		writeFile(filepath.Join(root, "guest/ldd"), []byte("#!/bin/sh\nexec /usr/lib/*/ld-linux-*.so.? --list \"$1\"\n")),
		os.MkdirAll(filepath.Join(root, g.temporary()), 0o755),
	)
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

func writeFile(path string, data []byte) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o755))
}

func runTool(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, bytes.TrimSpace(out))
	}
	return nil
}
