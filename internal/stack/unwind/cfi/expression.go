package cfi

// The operations (DW_OP_*) that call frame information may use.
const (
	opDeref     = 0x06
	opConst1u   = 0x08 // then signed and unsigned by turns, of 1, 2, 4 and 8 bytes
	opConst8s   = 0x0f
	opConstu    = 0x10
	opConsts    = 0x11
	opDup       = 0x12
	opDrop      = 0x13
	opOver      = 0x14
	opPick      = 0x15
	opSwap      = 0x16
	opRot       = 0x17
	opAbs       = 0x19
	opAnd       = 0x1a
	opDiv       = 0x1b
	opMinus     = 0x1c
	opMod       = 0x1d
	opMul       = 0x1e
	opNeg       = 0x1f
	opNot       = 0x20
	opOr        = 0x21
	opPlus      = 0x22
	opPlusConst = 0x23
	opShl       = 0x24
	opShr       = 0x25
	opShra      = 0x26
	opXor       = 0x27
	opBranch    = 0x28
	opEq        = 0x29
	opGe        = 0x2a
	opGt        = 0x2b
	opLe        = 0x2c
	opLt        = 0x2d
	opNe        = 0x2e
	opSkip      = 0x2f
	opLit0      = 0x30
	opReg0      = 0x50
	opBreg0     = 0x70
	opRegx      = 0x90
	opBregx     = 0x92
	opDerefSize = 0x94
	opNop       = 0x96
)

const (
	maxOperands   = 32
	maxOperations = 256 // an expression can loop
)

type evaluator struct {
	reader
	operands [maxOperands]uint64
	depth    int
}

// evaluate runs a DWARF expression, with the CFA as its first operand.
func evaluate(expression string, cfa uint64, frame *Frame, stack *Stack) (uint64, bool) {
	var buffer [maxExpressionBytes]byte
	program := buffer[:copy(buffer[:], expression)]
	e := evaluator{reader: reader{data: program}}
	e.push(cfa, true)
	for range maxOperations {
		if len(e.data) == 0 {
			result := e.pop()
			return result, !e.failed
		}
		op := e.byte()
		if op != opSkip && op != opBranch {
			e.operate(op, frame, stack)
			continue
		}
		if distance := e.int(2); op == opSkip || e.pop() != 0 {
			target := len(program) - len(e.data) + int(distance)
			if e.failed || target < 0 || target > len(program) {
				break
			}
			e.data = program[target:]
		}
	}
	return 0, false
}

func (e *evaluator) push(value uint64, ok bool) {
	if !ok || e.depth == maxOperands {
		e.fail()
		return
	}
	e.operands[e.depth] = value
	e.depth++
}

func (e *evaluator) pick(below int) (uint64, bool) {
	if below >= e.depth {
		return 0, false
	}
	return e.operands[e.depth-1-below], true
}

func (e *evaluator) pop() uint64 {
	if e.depth == 0 {
		e.fail()
		return 0
	}
	e.depth--
	return e.operands[e.depth]
}

func (e *evaluator) pushRegister(frame *Frame, column uint64, offset int64) {
	value, known := frame.Get(uint8(min(column, Columns)))
	e.push(value+uint64(offset), known)
}

func (e *evaluator) operate(op byte, frame *Frame, stack *Stack) {
	switch {
	case op >= opLit0 && op < opReg0:
		e.push(uint64(op-opLit0), true)
	case op >= opReg0 && op < opBreg0:
		e.pushRegister(frame, uint64(op-opReg0), 0)
	case op >= opBreg0 && op < opRegx:
		e.pushRegister(frame, uint64(op-opBreg0), e.sleb())
	case op == opRegx:
		e.pushRegister(frame, e.uleb(), 0)
	case op == opBregx:
		e.pushRegister(frame, e.uleb(), e.sleb())
	case op >= opConst1u && op <= opConst8s:
		if size := uint64(1) << ((op - opConst1u) / 2); op%2 == 0 {
			e.push(e.uint(size), true)
		} else {
			e.push(uint64(e.int(size)), true)
		}
	case op == opDeref:
		e.push(stack.Word(e.pop()))
	case op == opDerefSize:
		word, ok := stack.Word(e.pop())
		e.push(word&(1<<(8*e.uint(1))-1), ok)
	default:
		e.compute(op)
	}
}

func (e *evaluator) compute(op byte) {
	switch op {
	case opNop:
	case opConstu:
		e.push(e.uleb(), true)
	case opConsts:
		e.push(uint64(e.sleb()), true)
	case opDup:
		e.push(e.pick(0))
	case opOver:
		e.push(e.pick(1))
	case opPick:
		e.push(e.pick(int(e.byte())))
	case opDrop:
		e.pop()
	case opSwap:
		top, second := e.pop(), e.pop()
		e.push(top, true)
		e.push(second, true)
	case opRot:
		top, second, third := e.pop(), e.pop(), e.pop()
		e.push(top, true)
		e.push(third, true)
		e.push(second, true)
	case opAbs:
		n := int64(e.pop())
		e.push(uint64(max(n, -n)), true)
	case opNeg:
		e.push(-e.pop(), true)
	case opNot:
		e.push(^e.pop(), true)
	case opPlusConst:
		e.push(e.pop()+e.uleb(), true)
	default:
		right, left := e.pop(), e.pop()
		e.push(combine(op, left, right))
	}
}

func combine(op byte, a, b uint64) (uint64, bool) {
	var holds bool
	switch op {
	case opAnd:
		return a & b, true
	case opOr:
		return a | b, true
	case opXor:
		return a ^ b, true
	case opPlus:
		return a + b, true
	case opMinus:
		return a - b, true
	case opMul:
		return a * b, true
	case opDiv:
		if b == 0 {
			return 0, false
		}
		return uint64(int64(a) / int64(b)), true
	case opMod:
		return a % max(b, 1), b != 0
	case opShl:
		return a << b, true
	case opShr:
		return a >> b, true
	case opShra:
		return uint64(int64(a) >> b), true
	case opEq:
		holds = a == b
	case opNe:
		holds = a != b
	case opGe:
		holds = int64(a) >= int64(b)
	case opGt:
		holds = int64(a) > int64(b)
	case opLe:
		holds = int64(a) <= int64(b)
	case opLt:
		holds = int64(a) < int64(b)
	default:
		return 0, false
	}
	if holds {
		return 1, true
	}
	return 0, true
}
