package cpython

import (
	"math"
	"slices"

	"github.com/allocprof/allocprof/internal/stack/recipe"
)

// The recipe's variables.
const (
	codeVar recipe.Var = iota // first, for recipe.Run
	frameVar
	stateVar
	hashVar
	addressVar
	lengthVar
	scratchVar
)

const (
	maxNameBytes = 1024
	// A sample saves this much of a line table. The rest is read from the process.
	savedLineTableBytes, maxLineTableBytes = 2 << 10, 1 << 20
)

// Recipe outputs the thread's innermost CFrame, and then each frame: its address, entry word,
// instruction and code object, and unless it is an entry frame, what codeRecipe does. A zero ends them.
func (r *reader) Recipe() recipe.Recipe {
	data := *r.threadData()
	if r.recipe == nil || data != r.recipeData {
		r.recipe, r.recipeData = slices.Concat(r.stateRecipe(&data), r.framesRecipe()), data
	}
	return r.recipe
}

// stateRecipe finds the thread's state. A Py_tss_t is two ints: whether it is initialised, and the key.
func (r *reader) stateRecipe(data *threadData) recipe.Recipe {
	return slices.Concat(recipe.Recipe{
		recipe.Set(addressVar, r.process.Bias+r.key), recipe.Load(lengthVar, addressVar, 0),
		recipe.And(scratchVar, lengthVar, math.MaxUint32), recipe.JumpIfEqual(scratchVar, 0, recipe.End),
		recipe.Shift(lengthVar, lengthVar, -32),
	}, data.get(stateVar, lengthVar, scratchVar), recipe.Recipe{recipe.JumpIfEqual(stateVar, 0, recipe.End)})
}

func (r *reader) framesRecipe() (steps recipe.Recipe) {
	l, holder := r.layout, stateVar
	if l.cframe != 0 {
		steps = append(steps, recipe.Load(addressVar, stateVar, l.cframe))
		if l.minor >= 11 {
			holder = addressVar
		}
	}
	const tagBits = 3 // of a _PyStackRef, from 3.14 on
	steps = append(steps,
		recipe.Emit(addressVar), recipe.Load(frameVar, holder, l.currentFrame),
		recipe.Label("frame"), recipe.Emit(frameVar), recipe.JumpIfEqual(frameVar, 0, recipe.End),
		recipe.Load(lengthVar, frameVar, l.entry&^7), recipe.Emit(lengthVar),
		recipe.Load(scratchVar, frameVar, l.instruction), recipe.Emit(scratchVar),
		recipe.Load(codeVar, frameVar, l.code), recipe.And(codeVar, codeVar, ^uint64(tagBits)), recipe.Emit(codeVar),
		recipe.Load(frameVar, frameVar, l.previous))
	if l.hasEntryFrames() {
		shift := l.entry % 8 * 8
		steps = append(steps, recipe.And(lengthVar, lengthVar, 0xff<<shift), recipe.JumpIfEqual(lengthVar, uint64(l.entryValue)<<shift, "frame"))
	}
	return slices.Concat(steps, l.codeRecipe(savedLineTableBytes), recipe.Recipe{recipe.Jump("frame")})
}

// codeRecipe outputs a code object's hash and first line and, if that hash is new, what parseCode reads.
func (l *layout) codeRecipe(lineTableBytes int) recipe.Recipe {
	digest := recipe.Recipe{recipe.Digest(hashVar, addressVar, lengthVar)}
	save := recipe.Recipe{recipe.Emit(scratchVar), recipe.Copy(addressVar, lengthVar, maxNameBytes)}
	lineTable := recipe.Recipe{
		recipe.Load(addressVar, codeVar, l.lineTable), recipe.Load(lengthVar, addressVar, lengthOffset),
		recipe.Offset(addressVar, addressVar, bytesDataOffset),
	}
	return slices.Concat(
		recipe.Recipe{
			recipe.Load(hashVar, codeVar, l.firstLine), recipe.Shift(hashVar, hashVar, 32), recipe.Emit(hashVar), recipe.Add(hashVar, codeVar),
		},
		l.stringRecipe(l.name, "name"), digest, l.stringRecipe(l.fileName, "file"), digest, lineTable, digest,
		recipe.Recipe{recipe.Emit(hashVar), recipe.JumpIfSeen(hashVar, "seen")},
		recipe.Recipe{recipe.Emit(lengthVar), recipe.Copy(addressVar, lengthVar, lineTableBytes)},
		l.stringRecipe(l.name, "new name"), save, l.stringRecipe(l.fileName, "new file"), save,
		recipe.Recipe{recipe.Label("seen")})
}

// stringRecipe leaves the address, length in bytes and state of a str that the code object has.
func (l *layout) stringRecipe(member int64, done string) recipe.Recipe {
	return recipe.Recipe{
		recipe.Load(addressVar, codeVar, member), recipe.Load(lengthVar, addressVar, lengthOffset),
		recipe.Load(scratchVar, addressVar, stateOffset), recipe.And(scratchVar, scratchVar, stateMask),
		recipe.Offset(addressVar, addressVar, l.asciiData), recipe.JumpIfEqual(scratchVar, asciiState, done),
		recipe.Offset(addressVar, addressVar, l.unicodeData-l.asciiData), recipe.JumpIfEqual(scratchVar, latin1State, done),
		recipe.Add(lengthVar, lengthVar), recipe.JumpIfEqual(scratchVar, ucs2State, done),
		recipe.Add(lengthVar, lengthVar), recipe.Label(done),
	}
}
