package proc

import (
	"bufio"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// maxLayerPaths limits the paths that are tried for one file in one root.
	maxLayerPaths = 4096
	maxMountLine  = 1 << 20
	maxRootDepth  = 64
)

// overlayMount is an overlay's line of mountinfo. The layers are as whoever mounted it named them.
type overlayMount struct {
	root, point string
	upper       string
	lowers      []string
}

// findInLayers returns the mapped inode's file in a lower layer of the overlay that f is on, or nil.
// Nothing records which root and folder the layers' names start from, so it tries the likely ones.
// A wrong guess is harmless: only the very inode is accepted.
func (p *Process) findInLayers(m Mapping, f *os.File, mapped backing) *os.File {
	mount, ok := p.overlayOf(f)
	if !ok {
		return nil
	}
	root, err := p.Root()
	if err != nil {
		return nil
	}
	defer root.Close()
	paths := mount.layerPaths(root.outside(), m.Path)
	// The process's own mount namespace, the host's, and ours.
	for _, start := range []string{FDPath(root.dir), "/proc/1/root", "/"} {
		if found := mapped.findUnder(start, paths); found != nil {
			return found
		}
	}
	return nil
}

// findUnder looks for the inode at paths in the mount namespace of the folder start.
func (b backing) findUnder(start string, paths []string) *os.File {
	top, err := os.OpenFile(start+strings.Repeat("/..", maxRootDepth), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	root := &Root{dir: top}
	defer root.Close()
	for _, name := range paths {
		handle, _, err := root.resolve(name)
		if err != nil {
			continue
		}
		// The process may have chosen these names, so nothing is opened that cannot be its file.
		if !hasInode(handle, b.number) {
			handle.Close()
			continue
		}
		f, err := reopenRegular(handle, name)
		if err != nil {
			continue
		}
		if same, _ := b.isBehind(f); same {
			return f
		}
		f.Close()
	}
	return nil
}

// layerPaths lists where the lower layers may hold a file of the overlay. chroot is the path of the
// process's root, which mountinfo leaves out and maps does not.
func (o overlayMount) layerPaths(chroot, file string) []string {
	point := path.Join("/", chroot, o.point)
	inside, ok := strings.CutPrefix(file, strings.TrimSuffix(point, "/"))
	if !ok {
		return nil
	}
	// To fit many layers in a page of options, container runtimes name them from a folder above the upper one.
	folders := slices.Concat(ancestors(o.upper), ancestors(point))
	var paths []string
	for _, lower := range o.lowers {
		from := folders
		if path.IsAbs(lower) {
			from = []string{"/"}
		}
		for _, folder := range from {
			if len(paths) == maxLayerPaths {
				return paths
			}
			paths = append(paths, path.Join(folder, lower, o.root, inside))
		}
	}
	return paths
}

func ancestors(name string) (folders []string) {
	for path.IsAbs(name) && name != "/" {
		name = path.Dir(name)
		folders = append(folders, name)
	}
	return folders
}

// overlayOf finds the mount that f was opened through.
func (p *Process) overlayOf(f *os.File) (overlayMount, bool) {
	var stat unix.Statx_t
	if err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat); err != nil {
		return overlayMount{}, false
	}
	mounts, err := p.OpenFile("mountinfo", os.O_RDONLY)
	if err != nil {
		return overlayMount{}, false
	}
	defer mounts.Close()
	id := strconv.FormatUint(stat.Mnt_id, 10) + " "
	lines := bufio.NewScanner(mounts)
	lines.Buffer(nil, maxMountLine)
	for lines.Scan() {
		if strings.HasPrefix(lines.Text(), id) {
			return parseOverlayMount(lines.Text())
		}
	}
	return overlayMount{}, false
}

// parseOverlayMount is ours because prometheus/procfs keeps only the last of a repeated lowerdir+.
func parseOverlayMount(line string) (overlayMount, bool) {
	fields := strings.Split(line, " ")
	if len(fields) < 10 {
		return overlayMount{}, false
	}
	o := overlayMount{root: unescapeOctal(fields[3]), point: unescapeOctal(fields[4])}
	for option := range strings.SplitSeq(fields[len(fields)-1], ",") {
		name, value, _ := strings.Cut(option, "=")
		value = unescapeOctal(value)
		switch name {
		case "upperdir":
			o.upper = value
		case "lowerdir+":
			o.lowers = append(o.lowers, value)
		case "lowerdir":
			for _, layer := range listedLayer.FindAllString(value, -1) {
				o.lowers = append(o.lowers, escapedByte.ReplaceAllString(layer, "$1"))
			}
		}
	}
	return o, len(o.lowers) > 0
}

var (
	octalEscape = regexp.MustCompile(`\\[0-3][0-7]{2}`)
	// In lowerdir, a colon separates the layers unless it follows a backslash.
	listedLayer = regexp.MustCompile(`(?:\\.|[^:\\])+`)
	escapedByte = regexp.MustCompile(`\\(.)`)
)

func unescapeOctal(text string) string {
	return octalEscape.ReplaceAllStringFunc(text, func(escape string) string {
		return string([]byte{(escape[1]-'0')<<6 | (escape[2]-'0')<<3 | (escape[3] - '0')})
	})
}
