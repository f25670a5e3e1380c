package cfi

import "math"

// Call frame instructions (DW_CFA_*). The first three hold an operand in their low six bits.
const (
	cfaAdvance = 0x40
	cfaOffset  = 0x80
	cfaRestore = 0xc0
	cfaOperand = 0x3f

	cfaNop               = 0x00
	cfaSetLoc            = 0x01
	cfaAdvance1          = 0x02
	cfaAdvance2          = 0x03
	cfaAdvance4          = 0x04
	cfaOffsetExtended    = 0x05
	cfaRestoreExtended   = 0x06
	cfaUndefined         = 0x07
	cfaSameValue         = 0x08
	cfaRegister          = 0x09
	cfaRememberState     = 0x0a
	cfaRestoreState      = 0x0b
	cfaDefine            = 0x0c
	cfaDefineRegister    = 0x0d
	cfaDefineOffset      = 0x0e
	cfaDefineExpression  = 0x0f
	cfaExpression        = 0x10
	cfaOffsetSigned      = 0x11
	cfaDefineSigned      = 0x12
	cfaDefineOffsetSign  = 0x13
	cfaValOffset         = 0x14
	cfaValOffsetSigned   = 0x15
	cfaValExpression     = 0x16
	cfaNegateRAStateByPC = 0x2c
	cfaNegateRAState     = 0x2d
	cfaArgsSize          = 0x2e
	cfaOffsetNegative    = 0x2f
)

const (
	maxRememberedStates = 32
	maxExpressionBytes  = 256 // of all the expressions in one row
)

// state is a row under construction. The Offset of an expression rule indexes expressions.
type state struct {
	cfa     Rule
	columns [Columns]Rule
	// cfaByExpression is apart from cfa because a later instruction may go back to cfa's offset.
	cfaByExpression Rule
}

type interpreter struct {
	state
	reader
	cie         *cie
	location    uint64
	initial     state
	remembered  []state
	expressions [][]byte
}

// Row returns the rules that hold at a link-time address inside the FDE.
func (f *FDE) Row(addr uint64) (Row, bool) {
	in := interpreter{cie: &f.cie, location: f.Start}
	for _, program := range [...]reader{f.cie.program, f.program} {
		in.initial, in.reader = in.state, program
		for len(in.data) > 0 && in.location <= addr {
			in.execute(in.byte())
		}
		if in.failed {
			return Row{}, false
		}
	}
	return in.row()
}

func (in *interpreter) execute(op byte) {
	operand := uint64(op & cfaOperand)
	if op > cfaOperand {
		op &^= cfaOperand
	}
	factor := in.cie.dataFactor
	switch op {
	case cfaNop:
	case cfaNegateRAState, cfaNegateRAStateByPC:
		// Stripping an unsigned address changes nothing, so the walker strips them all.
	case cfaArgsSize:
		in.uleb()
	case cfaSetLoc:
		in.location = in.pointer(in.cie.encoding)
	case cfaAdvance:
		in.location += operand * in.cie.codeFactor
	case cfaAdvance1, cfaAdvance2, cfaAdvance4:
		in.location += in.uint(1<<(op-cfaAdvance1)) * in.cie.codeFactor

	case cfaOffset:
		in.set(operand, in.rule(AtCFA, 0, int64(in.uleb())*factor))
	case cfaOffsetExtended:
		in.set(in.uleb(), in.rule(AtCFA, 0, int64(in.uleb())*factor))
	case cfaOffsetNegative:
		in.set(in.uleb(), in.rule(AtCFA, 0, -int64(in.uleb())*factor))
	case cfaOffsetSigned:
		in.set(in.uleb(), in.rule(AtCFA, 0, in.sleb()*factor))
	case cfaValOffset:
		in.set(in.uleb(), in.rule(IsCFA, 0, int64(in.uleb())*factor))
	case cfaValOffsetSigned:
		in.set(in.uleb(), in.rule(IsCFA, 0, in.sleb()*factor))
	case cfaRegister:
		in.set(in.uleb(), in.rule(IsRegister, in.uleb(), 0))
	case cfaExpression:
		in.set(in.uleb(), in.expression(atExpression))
	case cfaValExpression:
		in.set(in.uleb(), in.expression(isExpression))
	case cfaUndefined:
		in.set(in.uleb(), Rule{Kind: Undefined})
	case cfaSameValue:
		in.set(in.uleb(), Rule{})
	case cfaRestore:
		in.restore(operand)
	case cfaRestoreExtended:
		in.restore(in.uleb())

	case cfaDefine:
		in.define(in.uleb(), int64(in.uleb()))
	case cfaDefineSigned:
		in.define(in.uleb(), in.sleb()*factor)
	case cfaDefineRegister:
		in.define(in.uleb(), int64(in.cfa.Offset))
	case cfaDefineOffset:
		in.cfa = in.rule(IsRegister, uint64(in.cfa.Base), int64(in.uleb()))
	case cfaDefineOffsetSign:
		in.cfa = in.rule(IsRegister, uint64(in.cfa.Base), in.sleb()*factor)
	case cfaDefineExpression:
		in.cfaByExpression = in.expression(isExpression)

	case cfaRememberState:
		if in.remembered = append(in.remembered, in.state); len(in.remembered) > maxRememberedStates {
			in.fail()
		}
	case cfaRestoreState:
		if last := len(in.remembered) - 1; last >= 0 {
			in.state, in.remembered = in.remembered[last], in.remembered[:last]
		} else {
			in.fail()
		}
	default:
		in.fail()
	}
}

func (in *interpreter) rule(kind Kind, base uint64, offset int64) Rule {
	if offset < math.MinInt32 || offset > math.MaxInt32 {
		in.fail()
	}
	return Rule{Kind: kind, Base: uint8(min(base, Columns)), Offset: int32(offset)}
}

func (in *interpreter) expression(kind Kind) Rule {
	in.expressions = append(in.expressions, in.block())
	return Rule{Kind: kind, Offset: int32(len(in.expressions) - 1)}
}

// set ignores the columns of vector and status registers, on which no stack depends.
func (in *interpreter) set(column uint64, rule Rule) {
	if column < Columns {
		in.columns[column] = rule
	}
}

func (in *interpreter) restore(column uint64) { in.set(column, in.initial.columns[column%Columns]) }

func (in *interpreter) define(base uint64, offset int64) {
	in.cfa, in.cfaByExpression = in.rule(IsRegister, base, offset), Rule{}
}

func (in *interpreter) row() (Row, bool) {
	row := Row{CFA: in.cfa, Signal: in.cie.signal}
	// An expression is copied, behind a byte for its length, so that a row does not hold its FDE.
	own := func(rule Rule) Rule {
		if rule.Kind == atExpression || rule.Kind == isExpression {
			expression := in.expressions[rule.Offset]
			rule.Offset = int32(len(row.expressions))
			row.expressions += string([]byte{byte(len(expression))}) + string(expression)
		}
		return rule
	}
	if in.cfaByExpression.Kind != Same {
		row.CFA = own(in.cfaByExpression)
	}
	for column, rule := range in.columns {
		rule.Column = uint8(column)
		if uint64(column) == in.cie.returnColumn {
			row.Return = own(rule)
		} else if rule.Kind != Same {
			row.Saved = append(row.Saved, own(rule))
		}
		if len(row.expressions) > maxExpressionBytes {
			return Row{}, false
		}
	}
	// The outermost frame needs no CFA.
	return row, row.CFA.Kind != Same || row.Return.Kind == Undefined
}
