package bench

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestTrialsOfRSS(t *testing.T) {
	growing := func(command func(t *testing.T) []string) service {
		return func(t *testing.T, _ string) ([]int, func()) {
			program := startProgram(t, command(t)...)
			return []int{program.Process.Pid}, func() { program.Advance("done") }
		}
	}
	script := func(tool, source string) service {
		return growing(func(t *testing.T) []string { return []string{testenv.Tool(t, tool), testdata(t, "grow/"+source)} })
	}
	heading("The growth in `RssAnon` plus `RssShmem` under a load, with `-p PID -hook none`:",
		"Program", "Growth", "Has a stack", "Has a whole stack", "Met")
	for _, trial := range []struct {
		name  string
		start service
	}{
		{"MariaDB", mariaDBService}, {"PostgreSQL", busyPostgres}, {"Redis", fillingRedis},
		{"A JVM", script("java", "Grow.java")}, {"python3", script("/usr/bin/python3", "grow.py")},
		{"Node.js", growing(func(t *testing.T) []string { return []string{requireNode(t), testdata(t, "grow/grow.js")} })},
		{"A Go service", growing(func(t *testing.T) []string {
			binary := filepath.Join(t.TempDir(), "grow")
			testenv.Run(t, "go", "build", "-o", binary, testdata(t, "grow/grow.go"))
			return []string{binary}
		})},
	} {
		t.Run(trial.name, func(t *testing.T) {
			pids, load := trial.start(t, "LD_LIBRARY_PATH=")
			s := attach(t, "-hook none", pids...)
			load()
			reportRSS(t, trial.name, s.stop())
		})
	}
}

// reportRSS counts a page that has taken the place of one from before the attach as growth too, so no share is above 100%.
func reportRSS(t *testing.T, name string, r result) {
	var file bytes.Buffer
	check(t, r.Write(&file))
	saved, err := exporter.Read(&file)
	check(t, err)
	profile := model.FromSnapshot(saved.Snapshot, saved.Names)
	var all, sampled, whole float64
	for i := range profile.Rows {
		switch row := &profile.Rows[i]; {
		case row.Memory() == "" || row.Site.Stack.Frames[0] == aggregate.BeforeAttach:
		case !row.HasStack() || row.Site.Stack.Frames[0] == aggregate.Lost || row.Site.Stack.Frames[0] == aggregate.Truncated:
			all += row.Resident.Bytes
		default:
			all, sampled = all+row.Resident.Bytes, sampled+row.Resident.Bytes
			if !slices.Contains(row.Site.Stack.Frames, aggregate.Truncated) {
				whole += row.Resident.Bytes
			}
		}
	}
	account := profile.Account()
	share := func(bytes float64) string { return fmt.Sprintf("%.1f%%", 100*bytes/all) }
	row(name, human.Bytes(account.Total.Change-account.Files.Change), share(sampled), share(whole), verdict(sampled/all-0.95, 0))
}

func fillingRedis(t *testing.T, _ string) ([]int, func()) {
	pid, benchmark := startRedis(t, func(command ...string) *testenv.Program { return startProgram(t, command...) })
	return []int{pid}, func() {
		testenv.Run(t, "redis-benchmark", append(benchmark(1000000), "-r", "100000000", "-d", "200", "-t", "set")...)
	}
}

// busyPostgres keeps its clients connected, since a backend's pages end with it.
func busyPostgres(t *testing.T, libraryPath string) ([]int, func()) {
	pid, client := startPostgres(t, libraryPath)
	testenv.Eventually(t, "the first client's backend to end", func() bool {
		return !slices.ContainsFunc(childrenOf(t, pid), func(child int) bool {
			title, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", child))
			return len(title) == 0 || bytes.Contains(title, []byte("127."))
		})
	})
	return append([]int{pid}, childrenOf(t, pid)...), func() {
		const work = `\echo ready
			set temp_buffers = '256MB'; create temp table notes as select g, repeat('x', 100) from generate_series(1, 800000) g;
			create table orders as select g, md5(g::text) from generate_series(1, 1500000) g;
			\echo done`
		psql := startProgram(t, append([]string{"sh", "-c", `{ printf "%s\n" "$0"; cat; } | "$@"`, work}, client("psql", "-q")...)...)
		psql.Await("done")
	}
}

func mariaDBService(t *testing.T, libraryPath string) ([]int, func()) {
	folder, address := t.TempDir(), testenv.FreeAddress(t)
	host, port, _ := net.SplitHostPort(address)
	socket := filepath.Join(folder, "socket")
	server := exec.Command(testenv.Tool(t, "mariadbd"), "--no-defaults", "--user=root", "--datadir", folder, "--socket", socket,
		"--bind-address", host, "--port", port, "--skip-grant-tables", "--innodb-buffer-pool-size=512M")
	testenv.Start(t, server)
	client := []string{"--no-defaults", "--socket", socket, "-e"}
	testenv.Eventually(t, "MariaDB", func() bool { return exec.Command("mariadb", append(client, "select 1")...).Run() == nil })
	return []int{server.Process.Pid}, func() {
		testenv.Run(t, "mariadb", append(client, `create database shop; use shop; set max_heap_table_size = 1 << 28;
			create table orders (id int primary key, note varchar(200)) select seq id, repeat('x', 150) note from seq_1_to_1000000;
			create table recent engine = memory select * from orders limit 300000`)...)
	}
}
