// Package allocator recognises memory allocators in ELF files by their symbols.
package allocator

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Role is what a function does to the heap.
type Role uint8

const (
	Alloc Role = iota
	Realloc
	Free
)

// maxArgs is how many arguments both architectures pass in registers.
const maxArgs = 6

// Function is one entry point of an allocator.
type Function struct {
	Name       string
	Addr, Size uint64 // link-time
	Role       Role
	// Positions of arguments from 0, or -1 for none. The bytes requested are size times count.
	// A function with OutArg stores the block there, and returns 0 on success.
	SizeArg, CountArg, PointerArg, OutArg, PoolArg int
	// InPlace marks a Realloc that never moves the block and returns its new size.
	InPlace bool
	// Throws means that an exception may cross the function, so it cannot have a return probe.
	Throws bool
	// Pooled marks a function that only the user knows. What it gives may be part of a block from malloc.
	Pooled bool
	// Resets marks a Free whose pointer is a pool, and that frees all of the pool's objects.
	Resets bool
}

// kinds are the words before "=" in a declaration, with the arguments that each implies.
var kinds = map[string]struct {
	args string
	Function
}{
	"malloc":         {"size", Function{Role: Alloc}},
	"calloc":         {"count,size", Function{Role: Alloc}},
	"aligned_alloc":  {"_,size", Function{Role: Alloc}},
	"memalign":       {"_,size", Function{Role: Alloc}},
	"posix_memalign": {"out,_,size", Function{Role: Alloc}},
	"new":            {"size", Function{Role: Alloc, Throws: true}},
	"realloc":        {"ptr,size", Function{Role: Realloc}},
	"renew":          {"ptr,size", Function{Role: Realloc, Throws: true}},
	"xallocx":        {"ptr,size", Function{Role: Realloc, InPlace: true}},
	"free":           {"ptr", Function{Role: Free}},
	"delete":         {"ptr", Function{Role: Free}},
	"reset":          {"pool", Function{Role: Free, Resets: true}},
}

// ParseFunctions reads a list of declarations such as "malloc=pool_get(_,size), free=pool_put".
// The functions have no addresses yet: Find looks them up by name.
func ParseFunctions(list string) ([]Function, error) {
	var functions []Function
	for _, declaration := range splitDeclarations(list) {
		function, err := parseDeclaration(declaration)
		if err == nil && slices.ContainsFunc(functions, func(f Function) bool { return f.Name == function.Name }) {
			err = errors.New("it is named twice: keep one")
		}
		if err != nil {
			return nil, fmt.Errorf("allocator function %q: %w", declaration, err)
		}
		functions = append(functions, function)
	}
	return functions, nil
}

// splitDeclarations cuts at the commas that are outside parentheses.
func splitDeclarations(list string) []string {
	var declarations []string
	start, inArgs := 0, false
	for i, c := range list + ")," {
		switch {
		case c == '(' || c == ')':
			inArgs = c == '('
		case c == ',' && !inArgs:
			if declaration := strings.TrimSpace(list[start:min(i, len(list))]); declaration != "" {
				declarations = append(declarations, declaration)
			}
			start = i + 1
		}
	}
	return declarations
}

func parseDeclaration(declaration string) (Function, error) {
	word, call, hasKind := strings.Cut(declaration, "=")
	if !hasKind {
		call = declaration
	}
	name, args, hasArgs := strings.Cut(call, "(")
	args, closed := strings.CutSuffix(args, ")")
	word, name = strings.TrimSpace(word), strings.TrimSpace(name)
	kind, known := kinds[word]
	switch {
	case hasKind && !known:
		return Function{}, fmt.Errorf("unknown kind %q: use malloc, calloc, realloc, aligned_alloc, posix_memalign, new, free or reset", word)
	case !hasKind && !hasArgs:
		return Function{}, errors.New("say what it does, as in malloc=NAME or free=NAME")
	case name == "" || strings.ContainsAny(name, " \t\n:=)"):
		return Function{}, errors.New("give one symbol as nm prints it, and a comma before the next")
	case hasArgs && !closed:
		return Function{}, errors.New("end the arguments with \")\", and put a comma before the next function")
	case !hasArgs:
		args = kind.args
	}
	function := kind.Function
	function.Name = name
	if err := function.placeArgs(args); err != nil {
		return Function{}, err
	}
	if !hasKind && function.PointerArg >= 0 {
		if function.SizeArg >= 0 {
			return Function{}, errors.New("ptr with size is ambiguous: start with realloc= or free=")
		}
		function.Role = Free
	}
	if function.Resets {
		function.PointerArg = function.PoolArg
	}
	if function.Role == Free {
		function.SizeArg, function.CountArg, function.PoolArg = -1, -1, -1
	}
	return function, function.checkArgs()
}

func (f *Function) placeArgs(args string) error {
	f.SizeArg, f.CountArg, f.PointerArg, f.OutArg, f.PoolArg = -1, -1, -1, -1, -1
	places := map[string]*int{"size": &f.SizeArg, "count": &f.CountArg, "ptr": &f.PointerArg, "out": &f.OutArg, "pool": &f.PoolArg}
	for i, arg := range strings.Split(args, ",") {
		arg = strings.TrimSpace(arg)
		switch place := places[arg]; {
		case arg == "_":
		case place == nil:
			return fmt.Errorf("unknown argument %q: use size, count, ptr, out, pool, or _ for any other", arg)
		case *place >= 0:
			return fmt.Errorf("%s appears twice: keep one", arg)
		case i >= maxArgs:
			return fmt.Errorf("%s is not among the first %d arguments: name a function that takes it earlier", arg, maxArgs)
		default:
			*place = i
		}
	}
	return nil
}

func (f *Function) checkArgs() error {
	switch {
	case f.Role != Free && f.SizeArg < 0:
		return errors.New("mark the argument that is the size, as in NAME(_,size)")
	case f.Resets && f.PointerArg < 0:
		return errors.New("mark the argument that is the pool, as in NAME(_,pool)")
	case f.Role != Alloc && f.PointerArg < 0:
		return errors.New("mark the argument that is the block, as in NAME(_,ptr)")
	case f.Role == Alloc && f.PointerArg >= 0:
		return errors.New("an allocation takes no ptr: use realloc=, or _ for that argument")
	case f.Role != Alloc && f.OutArg >= 0:
		return errors.New("only an allocation has out: use _ for that argument")
	}
	return nil
}
