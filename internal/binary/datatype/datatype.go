// Package datatype describes a program's variables and their types, as its debug information has
// them. That is untrusted: sizes and offsets may be anything, but no type contains itself.
package datatype

import "strings"

// Kind says which fields of a Type are set. Typedefs and qualifiers are looked through.
type Kind int

// The kinds of types. A reference is a Pointer, and an enum of Rust's is a Struct with Variants.
const (
	Scalar Kind = iota
	Pointer
	Function
	Array
	Struct
	Union
)

// Ref reads a type when it is needed, since pointers lead to most of a program's types.
// It gives nil for void, and for what cannot be read.
type Ref func() *Type

// Type is a type of C, C++ or Rust.
type Type struct {
	Kind Kind
	// Name is qualified, and has its template arguments. It is empty for an Array and most Pointers.
	Name        string
	Size, Align uint64
	// Declared is set if the file has only the type's name.
	Declared bool
	// Target is what a Pointer points to. For the type of a Rust vtable, it is the type that has the vtable.
	Target Ref
	// An Array has Count of Element. Count is 0 if the array takes the rest of its block.
	Element *Type
	Count   uint64
	Members []Member
	// Params are the template arguments that are types.
	Params []Ref
	// Tag tells which one of Variants is there. It is nil if there is only one.
	Tag      *Member
	Variants []Variant
}

// Member is a field or a base class. Bit fields and virtual bases are left out.
type Member struct {
	Name   string
	Offset uint64
	Type   *Type
	IsBase bool
}

// Variant is a member that is there only if the tag has Value, or for the Default, no other variant's.
type Variant struct {
	Member
	Value   uint64
	Default bool
}

// Variable is a global or static variable.
type Variable struct {
	// Addr is the link-time address, or for a thread-local variable its offset in the file's TLS.
	Addr uint64
	Type Ref
}

// Catalog is what one file says. A fault in one part of it loses only that part.
type Catalog interface {
	// Variables are sorted by address.
	Variables() (globals, threadLocals []Variable)
	// Find returns the struct or class with a qualified name, as a compiler or the demangler
	// spells it. It returns nil if there is none, or several that differ.
	Find(name string) *Type
	// HasRust reports whether any of the file was written in Rust.
	HasRust() bool
	// Err is the first fault so far.
	Err() error
}

// Split cuts a name at each separator that is outside brackets.
func Split(name, separator string) (parts []string) {
	depth, start := 0, 0
	for i := 0; i < len(name); i++ {
		switch c := name[i]; {
		case c == '<' || c == '(' || c == '[' || c == '{':
			depth++
		case c == '>' && !strings.HasSuffix(name[:i], "-") || c == ')' || c == ']' || c == '}':
			depth--
		case depth == 0 && i >= start && strings.HasPrefix(name[i:], separator):
			parts, start = append(parts, name[start:i]), i+len(separator)
		}
	}
	return append(parts, name[start:])
}
