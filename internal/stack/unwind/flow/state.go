package flow

import "github.com/allocprof/allocprof/internal/stack/unwind/cfi"

const (
	none      = cfi.Columns // in place of a register
	maxStores = 256         // on one path
)

type operation uint8

const (
	nothing  operation = iota
	forget             // register = something that is not tracked
	set                // register = base + offset; a constant if base is none
	add                // register += base
	subtract           // register -= base
	load               // register = [base + offset]
	store              // [base + offset] = register
)

// effect is one thing that an instruction does.
type effect struct {
	operation      operation
	register, base uint8
	offset         int32
}

// value is told in terms of the registers where the path began: as base + offset, or as what was
// in memory there. The zero value is unknown.
type value struct {
	kind   cfi.Kind
	base   uint8
	offset int32
}

func original(register uint8) value { return value{cfi.IsRegister, register, 0} }

func (v value) plus(offset int32) value {
	if v.kind == cfi.IsRegister {
		v.offset += offset
	} else if offset != 0 {
		return value{}
	}
	return v
}

// from reports whether v is a known distance from what register first held.
func (v value) from(register uint8) bool { return v.kind == cfi.IsRegister && v.base == register }

// stored is a write to the stack. Paths that fork share the writes that came before.
type stored struct {
	addr, value value
	count       int
	earlier     *stored
}

// state is what is known at one point of one path.
type state struct {
	registers [cfi.Columns + 1]value
	stores    *stored
}

func newState() (s state) {
	for register := range s.registers {
		s.registers[register] = original(uint8(register))
	}
	return s
}

func (s *state) load(addr value) value {
	if addr.kind != cfi.IsRegister {
		return value{}
	}
	for w := s.stores; w != nil; w = w.earlier {
		if w.addr == addr {
			return w.value
		}
	}
	return value{cfi.AtRegister, addr.base, addr.offset}
}

// slot returns where a register's first value was first put on the stack.
func (s *state) slot(arch *Arch, register uint8) (offset int32, ok bool) {
	for w := s.stores; w != nil; w = w.earlier {
		if w.value == original(register) && w.addr.from(arch.SP) {
			offset, ok = w.addr.offset, true
		}
	}
	return offset, ok
}

// execute applies an instruction, and fails if the path has become too much to track.
func (s *state) execute(arch *Arch, in *instruction) bool {
	for _, e := range in.effects {
		register, operand := &s.registers[e.register], s.registers[e.base].plus(e.offset)
		switch e.operation {
		case forget:
			*register = value{}
		case set:
			*register = operand
		case add, subtract:
			if !operand.from(none) {
				*register = value{}
			} else if e.operation == add {
				*register = register.plus(operand.offset)
			} else {
				*register = register.plus(-operand.offset)
			}
		case load:
			if operand.from(arch.SP) || operand.from(arch.FP) {
				*register = s.load(operand)
			} else {
				*register = value{}
			}
		case store:
			if !s.store(arch, operand, e.register) {
				return false
			}
		}
		s.registers[none] = original(none)
	}
	if in.control.isCall() {
		for register := range uint8(cfi.Columns) {
			if register != arch.SP && arch.Preserved>>register&1 == 0 {
				s.registers[register] = value{}
			}
		}
	}
	return true
}

func (s *state) store(arch *Arch, addr value, register uint8) bool {
	if !addr.from(arch.SP) && !addr.from(arch.FP) {
		return true
	}
	w := &stored{addr: addr, earlier: s.stores}
	if register != none {
		w.value = s.registers[register]
	}
	if s.stores != nil {
		w.count = s.stores.count + 1
	}
	s.stores = w
	return w.count < maxStores
}
