package recipe

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

const memoryBytes = 8192

func assemble(t *testing.T, recipes ...Recipe) []byte {
	t.Helper()
	program, err := Assemble(recipes...)
	if err != nil {
		t.Fatal(err)
	}
	return program
}

// runInC ends the test if the machine reads or writes out of bounds.
func runInC(t *testing.T, memory []byte, programs ...[]byte) (outputs []Output) {
	t.Helper()
	machine := filepath.Join(t.TempDir(), "machine")
	testenv.Run(t, "gcc", "-fsanitize=bounds", "-fsanitize-undefined-trap-on-error", "-o", machine, "testdata/machine.c")
	input := slices.Clone(memory)
	for _, program := range programs {
		input = append(append(input, program...), make([]byte, MaxInstructions*instructionBytes-len(program))...)
	}
	cmd := exec.Command(machine)
	cmd.Stdin = bytes.NewReader(input)
	printed, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(printed)) {
		output, _ := hex.DecodeString(strings.TrimSpace(line))
		outputs = append(outputs, output)
	}
	return outputs
}

func TestBothMachinesAgree(t *testing.T) {
	random, memory := rand.New(rand.NewPCG(1, 2)), make([]byte, memoryBytes)
	for i := range memory {
		memory[i] = byte(random.Uint32())
	}
	v := func() Var { return Var(random.IntN(variables)) }
	var programs [][]byte
	for range 300 {
		var r Recipe
		for i := range 40 {
			a, b, label := v(), v(), fmt.Sprint(i+1+random.IntN(min(3, 40-i)))
			r = append(r, Label(fmt.Sprint(i)), []Instruction{
				Set(a, random.Uint64N(memoryBytes+300)), Set(a, random.Uint64N(300)), Offset(a, b, random.Int64N(64)-32), Add(a, b), Subtract(a, b),
				And(a, b, memoryBytes-1), Shift(a, b, random.IntN(127)-63), Load(a, b, 3), Copy(a, b, 2500), Digest(a, b, v()),
				Jump(label), JumpIfEqual(a, 0, label), JumpIfBelow(a, b, label),
			}[random.IntN(13)], Emit(a))
		}
		programs = append(programs, assemble(t, append(r, Label("40"))))
	}
	for i, got := range runInC(t, memory, programs...) {
		if want := Run(programs[i], bytes.NewReader(memory)); !bytes.Equal(got, want[:min(len(want), MaxOutputBytes)]) {
			t.Fatalf("program %d gives\n%x in C, and\n%x in Go", i, got, want)
		}
	}
}

func TestRunsAreBounded(t *testing.T) {
	random, noise := rand.New(rand.NewPCG(3, 4)), make([]byte, MaxInstructions*instructionBytes)
	programs := [][]byte{
		assemble(t, Recipe{Label("again"), Jump("again")}),
		assemble(t, Recipe{Set(1, 1<<63), Label("again"), Copy(0, 1, 1<<62), Jump("again")}),
	}
	for range 200 {
		for i := range noise {
			if noise[i] = byte(random.Uint32()); i%instructionBytes == 0 {
				noise[i] = 1 + noise[i]%byte(opJumpSeen)
			}
		}
		programs = append(programs, slices.Clone(noise))
	}
	outputs := runInC(t, make([]byte, memoryBytes), programs...)
	if len(outputs[0]) != 8 || len(outputs[1]) != MaxOutputBytes {
		t.Errorf("endless programs output %d and %d bytes", len(outputs[0]), len(outputs[1]))
	}
	if i := slices.IndexFunc(outputs, func(o Output) bool { return len(o) > MaxOutputBytes }); i >= 0 || len(outputs) != len(programs) {
		t.Errorf("program %d of %d output too much", i, len(outputs))
	}
}

func TestEachRecipeHasItsOwnOutput(t *testing.T) {
	once := Recipe{Set(0, 77), JumpIfSeen(0, End), Set(1, 3), Copy(2, 1, 8)}
	program := assemble(t, once, Recipe{Emit(0), Emit(1)})
	for run, output := range runInC(t, append([]byte("abcd"), make([]byte, memoryBytes-4)...), program, program) {
		first, second := output.Next(), output.Next()
		seen, _ := first.Word()
		if text, _ := first.Bytes(); seen != uint64(run) || string(text) != []string{"abc", ""}[run] {
			t.Errorf("run %d: seen is %d, and the copy %q", run, seen, text)
		}
		if !bytes.Equal(second, make([]byte, 16)) {
			t.Errorf("run %d: the second recipe started with %x", run, second)
		}
	}
}

func TestBadRecipesAreRefused(t *testing.T) {
	for _, r := range []Recipe{{Jump("nowhere")}, {Emit(variables)}, slices.Repeat(Recipe{Emit(0)}, MaxInstructions)} {
		if _, err := Assemble(r); err == nil {
			t.Errorf("%v was assembled", r)
		}
	}
}
