package bench

import (
	"fmt"
	"io"
	"math"
	"os/exec"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/test/blackbox"
)

// A backend holds a sorted cursor, and has closed another, in a transaction that failed.
func TestTrialsOfPostgresPools(t *testing.T) {
	_, client := startPostgres(t, "LD_LIBRARY_PATH="+privateLibraries(t, "libc.so.6", "libstdc++.so.6"))
	psql := exec.Command("env", client("psql", "-qAt")...)
	input, _ := psql.StdinPipe()
	output, _ := psql.StdoutPipe()
	testenv.Start(t, psql)
	ask := func(sql string) (answer float64) {
		io.WriteString(input, sql+"\n")
		_, err := fmt.Fscanln(output, &answer)
		check(t, err)
		return answer
	}
	const held = "SELECT sum(total_bytes) FROM pg_backend_memory_contexts;"
	const sort = "BEGIN; DECLARE c CURSOR FOR SELECT repeat('x', 400) || g FROM generate_series(1, 150000) g ORDER BY -g; MOVE 1 IN c;"
	pid := int(ask("SET work_mem = '1GB'; SET jit = off; SELECT pg_backend_pid();"))
	recipe := blackbox.Recipe(t, fmt.Sprint("postgresql", ask("SELECT current_setting('server_version_num')::int / 10000;")))
	start := cpuOf(t, pid)
	ask(sort + "ROLLBACK; SELECT 0;")
	unprofiled, before := cpuOf(t, pid)-start, ask(held)

	s := newSession(t, "-p", fmt.Sprint(pid), "-interval", "32k", "-allocator", recipe)
	s.start(func() { testenv.Start(t, s.Cmd) })
	start = cpuOf(t, pid)
	ask(sort + "SELECT 1/0; ROLLBACK; SELECT 0;")
	profiled, grown := cpuOf(t, pid)-start, ask(sort+held)-before
	r := s.stop()

	var live, unused, inTuples float64
	for _, sample := range r.Sample {
		const inuseSpace = 3
		bytes := float64(sample.Value[inuseSpace])
		live += bytes
		leaf := sample.Location[0].Line[0].Function.Name
		if strings.HasPrefix(leaf, "palloc") { // the newer recipe names what palloc calls
			leaf = sample.Location[1].Line[0].Function.Name
		}
		switch {
		case leaf == "[unused in pool]":
			unused += bytes
		case strings.HasSuffix(leaf, "_minimal_tuple"):
			inTuples += bytes
		}
	}
	heading("A PostgreSQL backend, by the manual's recipe:", "Its own count", "Live", "In tuples", "Unused in pools", "Its CPU")
	row(human.Bytes(grown), human.Bytes(live), human.Bytes(inTuples), human.Bytes(unused), fmt.Sprintf("×%.0f", profiled.Seconds()/unprofiled.Seconds()))
	// About 2,000 samples give a standard deviation of 2%.
	if math.Abs(live-grown) > 0.1*grown || inTuples < 150000*400 {
		t.Errorf("the backend's bytes are not under the callers of palloc:\n%s", r.messages)
	}
}
