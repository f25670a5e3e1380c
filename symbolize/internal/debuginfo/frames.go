package debuginfo

import (
	"debug/dwarf"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/symbolize/internal/spans"
)

const (
	maxInlineDepth = 256
	maxOriginHops  = 8
	maxScopes      = 16
)

// cLanguages are the versions of C, which has no scopes to qualify a name with.
var cLanguages = []uint64{0x01, 0x02, 0x0c, 0x1d, 0x2c}

func (u *unit) frames(addr uint64) []Frame {
	program := u.lineProgram()
	var where Frame
	if u.root.stmtList.present() {
		if row, ok := u.index(rowIndex, program.run).Innermost(addr); ok {
			at := unpackPosition(row.Value)
			where = Frame{File: program.path(uint64(at.file)), Line: int(at.line)}
		}
	}
	u = u.withFunctions()
	// A child follows its parent, so falling offsets lead from the innermost call to its function.
	var offsets []uint64
	for span := range u.index(functionIndex, u.indexFunctions).Covering(addr) {
		offsets = append(offsets, span.Value)
	}
	slices.Sort(offsets)
	var frames []Frame
	for _, offset := range slices.Backward(slices.Compact(offsets)) {
		e := u.entryAt(offset)
		where.LinkageName, where.Name = u.nameOf(e)
		frames = append(frames, where)
		if e.tag == dwarf.TagSubprogram {
			return frames
		}
		where = Frame{File: program.path(e.callFile.number), Line: int(uint32(e.callLine.number))}
		if len(frames) == maxInlineDepth {
			return append(frames, Frame{})
		}
	}
	if len(frames) == 0 && where.File == "" {
		return nil
	}
	return append(frames, where)
}

func (u *unit) indexFunctions(functions *spans.Builder) {
	for e := range u.walk() {
		if e.tag == dwarf.TagSubprogram || e.tag == dwarf.TagInlinedSubroutine {
			u.eachRange(e, func(low, high uint64) { functions.Add(low, high, e.offset) })
		}
	}
}

// declaration is what an entry and the entries that it is an instance of say about its name.
type declaration struct {
	unit              *unit
	entry             *entry
	name, linkageName string
	// complete is false where the chain leads to a file that is not at hand.
	complete bool
}

func (u *unit) declarationOf(e *entry) (d declaration) {
	for range maxOriginHops {
		d.unit, d.entry = u, e
		if d.name == "" {
			d.name = u.text(e.name, u.info)
		}
		if d.linkageName == "" {
			d.linkageName = u.text(e.linkageName, u.info)
		}
		if d.complete = !e.origin.present(); d.complete {
			break
		}
		var offset uint64
		if u, offset = u.follow(e.origin); u == nil {
			break
		}
		e = u.entryAt(offset)
	}
	return d
}

// nameOf qualifies by scope where there is no mangled name, as for gcc's local and static functions.
func (u *unit) nameOf(e *entry) (linkageName string, name []string) {
	d := u.declarationOf(e)
	// In C a linkage name is an internal alias, such as __GI_strdup.
	if strings.HasPrefix(d.linkageName, "_Z") || strings.HasPrefix(d.linkageName, "_R") {
		return d.linkageName, nil
	}
	if d.name == "" {
		return "", nil
	}
	name = []string{d.name}
	for d.complete && len(name) <= maxScopes && !slices.Contains(cLanguages, d.unit.root.language.number) {
		scope, ok := d.unit.index(scopeIndex, d.unit.indexScopes).Innermost(d.entry.offset)
		if !ok {
			break
		}
		d = d.unit.declarationOf(d.unit.entryAt(scope.Value))
		name = append(name, scopeName(d, name[len(name)-1]))
	}
	slices.Reverse(name)
	return "", name
}

func scopeName(scope declaration, member string) string {
	switch {
	case scope.name != "":
		return scope.name
	case scope.entry.tag == dwarf.TagNamespace:
		return "(anonymous namespace)"
	case strings.HasPrefix(member, "operator()"):
		return "{lambda}"
	}
	return "{unnamed type}"
}

// indexScopes maps the offset of each function, type and namespace to that of the one around it.
func (u *unit) indexScopes(scopes *spans.Builder) {
	var around [maxDepth + 2]uint64 // by depth; 0 for none
	for e, depth := range u.walk() {
		around[depth+1] = around[depth]
		switch e.tag {
		case dwarf.TagSubprogram, dwarf.TagNamespace, dwarf.TagClassType, dwarf.TagStructType, dwarf.TagUnionType:
			around[depth+1] = e.offset
			if around[depth] != 0 {
				scopes.Add(e.offset, e.offset+1, around[depth])
			}
		}
	}
}
