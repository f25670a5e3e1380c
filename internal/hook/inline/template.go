package inline

import (
	"bytes"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/hook/inline/shape"
)

// By way of the library, a diverted call takes four jumps. So malloc and free get a shortcut, which
// takes two: a copy of the library's check that runs on into the trampoline.
//
//	way to the hook   for a call that the check does not let pass
//	undo              the function jumps here
//	template          starts a line of the cache
//	trampoline
const (
	templateOffset = 64
	hookWayOffset  = templateOffset - 16
	shortcutBytes  = 256
)

// placeholders are the bytes that stand, eight times over, for a variable's address in a template.
var placeholders = map[byte]string{0x11: "epoch", 0x22: "threads", 0x33: "filter"}

func templateName(s patchSite) string { return "template_" + string(shape.WayIn(s.Function)) }

func hasShortcut(s patchSite) bool { return ownLayout().has(templateName(s)) }

// buildShortcut fills in code, which is to be at addr. toHook is a stub that expects the undo to have
// run. It returns nil if the process's library has no template for the function.
func buildShortcut(code []byte, addr, toHook uint64, s patchSite, library *image, undo []byte) (*detour.Detour, error) {
	const maxTemplateBytes = shortcutBytes - templateOffset - detour.MaxTrampolineBytes
	size := library.symbols[templateName(s)].size
	if size == 0 || size > maxTemplateBytes {
		return nil, nil
	}
	template, err := library.read(library.address(templateName(s)), int(size))
	if err != nil {
		return nil, err
	}
	for placeholder, name := range placeholders {
		template = bytes.Replace(template, bytes.Repeat([]byte{placeholder}, wordBytes), byteOrder.AppendUint64(nil, library.address(name)), 1)
	}
	entry := uint64(templateOffset - len(undo))
	d, err := detour.Divert(s.code, addr+entry, addr+templateOffset+size)
	if err != nil {
		return nil, err
	}
	copy(code[hookWayOffset:], detour.JumpX86(addr+hookWayOffset, toHook))
	copy(code[entry:], slices.Concat(undo, template, d.Trampoline))
	return d, nil
}
