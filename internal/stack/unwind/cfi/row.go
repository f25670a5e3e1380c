package cfi

import "encoding/binary"

// Columns is the number of registers that are tracked, by DWARF number.
const Columns = 32

// Kind says how a Rule finds a value: "Is" gives the value itself, and "At" its address.
type Kind uint8

// The CFA, or canonical frame address, is the caller's stack pointer at the call.
const (
	Same       Kind = iota // the register has not changed
	Undefined              // the value is lost
	IsCFA                  // CFA + Offset
	AtCFA                  // [CFA + Offset]
	IsRegister             // Base + Offset
	AtRegister             // [Base + Offset]
	isExpression
	atExpression
)

// Rule recovers the value that the register Column had in the caller.
type Rule struct {
	Kind         Kind
	Column, Base uint8
	Offset       int32
}

// Row holds the rules that lead from a frame to its caller, at one instruction.
type Row struct {
	// CFA finds the canonical frame address, and Return the return address.
	CFA, Return Rule
	// Saved has a rule for each other register that is not Same.
	Saved []Rule
	// Signal says that the "caller" was interrupted: Return is its next instruction.
	Signal bool

	expressions string
}

// ABI is what a calling convention leaves unsaid in the rules.
type ABI struct {
	SP, FP uint8
	// Preserved has a bit for each register that a function must restore before it returns.
	Preserved uint32
}

// Frame is what is known of the registers in one function's activation.
type Frame struct {
	PC    uint64
	R     [Columns]uint64
	Known uint32 // a bit for each of R
}

// Get returns a register's value, if it is known.
func (f *Frame) Get(column uint8) (uint64, bool) {
	return f.R[column%Columns], f.Known>>column&1 != 0
}

// Set gives a register a value, or makes it unknown.
func (f *Frame) Set(column uint8, value uint64, known bool) {
	f.R[column%Columns] = value
	f.Known &^= 1 << column
	if known {
		f.Known |= 1 << column
	}
}

// Stack is a copy of the memory at Base.
type Stack struct {
	Base uint64
	Data []byte
	Far  Far
}

// Far is a second part of a copy, from another stack or from further up the same.
type Far struct {
	Start uint64
	Data  []byte
}

// Word returns the eight bytes at addr, if the copy has them.
func (s *Stack) Word(addr uint64) (uint64, bool) {
	if word, ok := wordAt(s.Data, addr-s.Base); ok {
		return word, true
	}
	return wordAt(s.Far.Data, addr-s.Far.Start)
}

func wordAt(data []byte, at uint64) (uint64, bool) {
	if size := uint64(len(data)); at >= size || size-at < 8 {
		return 0, false
	}
	return binary.LittleEndian.Uint64(data[at:]), true
}

// Apply computes the caller of frame. It fails if the CFA or the return address is out of reach.
func (r *Row) Apply(abi *ABI, frame, caller *Frame, stack *Stack) bool {
	cfa, ok := r.value(r.CFA, 0, frame, stack)
	if !ok {
		return false
	}
	if caller.PC, ok = r.value(r.Return, cfa, frame, stack); !ok {
		return false
	}
	caller.R, caller.Known = frame.R, frame.Known&abi.Preserved
	caller.Set(abi.SP, cfa, true)
	for _, rule := range r.Saved {
		value, known := r.value(rule, cfa, frame, stack)
		caller.Set(rule.Column, value, known)
	}
	return true
}

func (r *Row) value(rule Rule, cfa uint64, frame *Frame, stack *Stack) (value uint64, ok bool) {
	switch rule.Kind {
	case AtCFA:
		return stack.Word(cfa + uint64(rule.Offset))
	case IsCFA:
		return cfa + uint64(rule.Offset), true
	case Same:
		return frame.Get(rule.Column)
	case IsRegister, AtRegister:
		value, ok = frame.Get(rule.Base)
		value += uint64(rule.Offset)
	case isExpression, atExpression:
		expression := r.expressions[rule.Offset:]
		value, ok = evaluate(expression[1:][:expression[0]], cfa, frame, stack)
	}
	if ok && (rule.Kind == AtRegister || rule.Kind == atExpression) {
		return stack.Word(value)
	}
	return value, ok
}
