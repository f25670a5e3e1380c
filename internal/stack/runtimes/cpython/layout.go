package cpython

// layout has the offsets of one series, on any 64-bit machine. CPython keeps them for all of a
// series' releases. A field that a series lacks is zero.
type layout struct {
	minor int

	// Of PyThreadState. currentFrame is of the CFrame, in the series that have both.
	cframe, currentFrame int64
	// Of CFrame, which each call of the interpreter's loop keeps on the native stack until 3.12.
	previousCFrame int64

	// Of a frame. entry is the byte that has entryValue in the outermost frame of such a call.
	previous, code, instruction, entry int64
	entryValue                         byte

	// Of PyCodeObject. size is that of its fixed part, which the bytecode follows from 3.11 on.
	firstLine, name, fileName, lineTable, size int64

	// Of a compact str: where the characters start if they are ASCII, and if they are not.
	asciiData, unicodeData int64
}

// These are the same in every series.
const (
	lengthOffset    = 16 // of a str or bytes
	stateOffset     = 32 // of a str
	bytesDataOffset = 32
	basicSizeOffset = 32 // of a type

	// A str's state has its bytes for each character, and the bits "compact" and "ascii".
	stateMask, asciiState, latin1State, ucs2State, ucs4State = 0x7c, 0x64, 0x24, 0x28, 0x30

	// _PyRuntime starts with _Py_DebugOffsets from 3.13 on.
	freeThreadedOffset = 16
)

var layouts = map[int]*layout{
	10: {
		minor: 10, cframe: 48, currentFrame: 24, previousCFrame: 8, previous: 24, code: 32, instruction: 96,
		firstLine: 40, name: 112, fileName: 104, lineTable: 120, size: 176, asciiData: 48, unicodeData: 72,
	},
	11: {
		minor: 11, cframe: 56, currentFrame: 8, previousCFrame: 16, previous: 48, code: 32, instruction: 56, entry: 68, entryValue: 1,
		firstLine: 72, name: 128, fileName: 112, lineTable: 136, size: 184, asciiData: 48, unicodeData: 72,
	},
	12: {
		minor: 12, cframe: 56, previous: 8, instruction: 56, entry: 70, entryValue: 3,
		firstLine: 68, name: 128, fileName: 112, lineTable: 136, size: 192, asciiData: 40, unicodeData: 56,
	},
	13: {
		minor: 13, currentFrame: 72, previous: 8, instruction: 56, entry: 70, entryValue: 3,
		firstLine: 68, name: 128, fileName: 112, lineTable: 136, size: 200, asciiData: 40, unicodeData: 56,
	},
	14: {
		minor: 14, currentFrame: 72, previous: 8, instruction: 56, entry: 74, entryValue: 3,
		firstLine: 68, name: 128, fileName: 112, lineTable: 136, size: 208, asciiData: 40, unicodeData: 56,
	},
}

// hasEntryFrames reports whether each call of the interpreter's loop puts a frame without code on the native stack.
func (l *layout) hasEntryFrames() bool { return l.minor >= 12 }
