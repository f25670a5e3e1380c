package e2e

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// These tests keep the promises to users of a release: what was written against it still works,
// and what it stored still opens whole. Each turns what the binary does into facts, one a line.
// `make release-records` runs them on the release, to record its facts and its files.

const (
	records = "testdata/release/"
	// firstRecords has the files of the release before, which must open too.
	firstRecords = records + "7280d91/"
	apidiff      = "golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f"
)

var releaseSource = flag.String("record", "", "remake the records from the release, whose source is in this `folder` and whose binary is $ALLOCPROF")

func recording() bool { return *releaseSource != "" }

// checkFacts requires every fact that was recorded in a file. There may be new ones.
func checkFacts(t *testing.T, path string, facts []string) {
	t.Helper()
	slices.Sort(facts)
	if recording() {
		if err := os.WriteFile(path, []byte(strings.Join(slices.Compact(facts), "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	// An empty record gives one empty fact, which fails.
	for fact := range strings.SplitSeq(strings.TrimSpace(textOf(t, path)), "\n") {
		if !slices.Contains(facts, fact) {
			t.Errorf("%s: no longer true: %s", path, fact)
		}
	}
}

func TestReleasedAPIStillCompiles(t *testing.T) {
	tools := t.TempDir()
	testenv.Run(t, "env", "GOBIN="+tools, "go", "install", apidiff)
	for _, name := range []string{"allocprof", "aggregate", "exporter", "loader", "symbolize"} {
		record, _ := filepath.Abs(records + name + ".api")
		cmd := exec.Command(filepath.Join(tools, "apidiff"), "-incompatible", record, "./"+strings.TrimPrefix(name, "allocprof"))
		cmd.Dir = "../.."
		if recording() {
			cmd.Dir, cmd.Args[1] = *releaseSource, "-w"
		}
		if result := finish(t, cmd); result != (outcome{}) {
			t.Errorf("%s: status %d\n%s%s", name, result.status, result.stdout, result.stderr)
		}
	}
}

func TestReleasedFlagsRemain(t *testing.T) {
	usage := regexp.MustCompile(`(?m)^  (-\S+)( \S+)?`)
	var facts []string
	for _, command := range []string{"", "check ", "diff ", "retainers ", "view "} {
		help := invoke(t, strings.Fields(command+"-h")...)
		for _, match := range usage.FindAllStringSubmatch(help.stdout+help.stderr, -1) {
			fact := "allocprof " + command + match[1]
			if match[2] != "" {
				fact += " VALUE"
			}
			facts = append(facts, fact)
		}
	}
	checkFacts(t, records+"flags.txt", facts)
}

func TestReleasedRoutesAndSeriesRemain(t *testing.T) {
	store := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/proto")
	}))
	t.Cleanup(store.Close)
	h := newFleetHost(t, build(t, "service.c"), `cp service doomed; cp service busy
		sleep 600 & service quiet & busy hot & doomed quiet & doomed=$!
		{ until test -e /crash; do sleep 0.05; done; kill -ABRT $doomed; } &
		allocprof -all -exclude sleep -listen $ADDRESS -postmortems /tmp -push `+store.URL)
	testenv.Start(t, h.Cmd)
	// Some series appear only with their first event.
	h.await("allocprof_inuse_bytes", `comm="doomed"`)
	os.WriteFile(filepath.Join(h.root, "crash"), nil, 0o644)
	h.await("allocprof_postmortems_total")
	h.await("allocprof_inuse_bytes", `comm="service"`)
	h.await("allocprof_alloc_bytes_total", `coverage="partial"`)
	h.await("allocprof_skipped_processes")
	checkFacts(t, records+"series.txt", seriesFacts(string(get(t, h.address, "/metrics"))))

	var facts []string
	for _, path := range strings.Fields(`/ /-/healthy /-/ready /metrics /metrics?service=service /discovery /snapshot
		/debug/pprof/heap /debug/pprof/heap?seconds=1 /debug/pprof/heap?merge=1 /debug/pprof/heap?service=service /debug/pprof/allocs
		/api/page /api/profile /api/profile?measure=allocated /api/folded /api/lifetimes /api/suspects`) {
		response, err := http.Get("http://" + h.address + path)
		if err != nil {
			t.Fatal(err)
		}
		kind, _, _ := strings.Cut(response.Header.Get("Content-Type"), ";")
		facts = append(facts, fmt.Sprintf("GET %s gives %d, %s", path, response.StatusCode, kind))
		response.Body.Close()
	}
	checkFacts(t, records+"routes.txt", facts)
}

// seriesFacts gives each series' type and labels, and the values of the labels that are enumerations.
func seriesFacts(metrics string) (facts []string) {
	for _, match := range regexp.MustCompile(`(?m)^# TYPE (allocprof_\w+) (\w+)`).FindAllStringSubmatch(metrics, -1) {
		facts = append(facts, match[1]+" is a "+match[2])
	}
	label := regexp.MustCompile(`(\w+)=("(?:[^"\\]|\\.)*")`)
	for _, line := range regexp.MustCompile(`(?m)^(allocprof_\w+)\{(.*)\}`).FindAllStringSubmatch(metrics, -1) {
		name := line[1]
		for _, pair := range label.FindAllStringSubmatch(line[2], -1) {
			switch key := pair[1]; {
			case key == "systemd_unit", key == "container_id", key == "namespace", key == "pod":
				// These depend on where the test runs.
			case key == "table", key == "result", key == "coverage", name == "allocprof_drops_total":
				facts = append(facts, name+" has "+pair[0])
			default:
				facts = append(facts, name+" has "+key)
			}
		}
	}
	return facts
}

func TestReleasedFilesOpenWhole(t *testing.T) {
	if recording() {
		recordFiles(t)
	} else {
		checkFiles(t, firstRecords)
	}
	checkFiles(t, records)
}

func checkFiles(t *testing.T, directory string) {
	file := func(name string) string {
		path, _ := filepath.Abs(directory + name + ".pb.gz")
		return path
	}
	for _, name := range []string{"profile", "snapshot", "diff", "retainers", "postmortem"} {
		checkFacts(t, directory+name+".txt", jsonFacts(t, invoke(t, "view", "-format", "json", file(name))))
	}
	again := filepath.Join(t.TempDir(), "diff.pb.gz")
	testenv.Run(t, allocprof(t), "diff", "-o", again, file("earlier"), file("snapshot"))
	checkFacts(t, directory+"diff.txt", jsonFacts(t, invoke(t, "view", "-format", "json", again)))
}

// jsonFacts gives each value that `view` printed, after its path. Stacks go by their IDs and not by their rank.
func jsonFacts(t *testing.T, result outcome) (facts []string) {
	t.Helper()
	var document map[string]any
	if err := json.Unmarshal([]byte(result.stdout), &document); err != nil || result.status != 0 {
		t.Fatalf("%v: %+v", err, result)
	}
	if stacks, _ := document["stacks"].([]any); len(stacks) == 0 {
		t.Fatalf("no stacks in %s", result.stdout)
	}
	// These are sentences, which may be reworded.
	delete(document, "sampler")
	if account, ok := document["account"].(map[string]any); ok {
		maps.DeleteFunc(account, func(key string, _ any) bool { return key == "cause" || key == "notes" })
	}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			for key, field := range value {
				walk(path+"."+key, field)
			}
		case []any:
			for i, element := range value {
				var key any = i
				if stack, _ := element.(map[string]any); stack["stack_id"] != nil {
					key = stack["stack_id"]
				}
				walk(fmt.Sprintf("%s[%v]", path, key), element)
			}
		default:
			text, _ := json.Marshal(value)
			facts = append(facts, path+" = "+string(text))
		}
	}
	walk("", document)
	return facts
}

// recordFiles has the release write one file of each kind.
func recordFiles(t *testing.T) {
	here, _ := os.Getwd()
	leaky := testenv.Build(t, "../../docs/examples/leaky.c", "-ffile-prefix-map="+here+"=test/e2e")
	cmd, root := privateHost(t, `set -e; address=`+testenv.FreeAddress(t)+`
		leaky 60 & pid=$!; sleep 1
		allocprof -p $pid -interval 64k -listen $address -postmortems /run -o /tmp/last.pb.gz & profiler=$!
		allocprof -p $pid -interval 64k -d 4s -o profile.pb.gz
		wget -Y off -O earlier.pb.gz http://$address/snapshot
		allocprof retainers -p $pid -interval 64k -d 1s -o retainers.pb.gz
		wget -Y off -O snapshot.pb.gz http://$address/snapshot
		allocprof diff -o diff.pb.gz earlier.pb.gz snapshot.pb.gz
		kill -ABRT $pid; wait $profiler
		mv /run/*.pb.gz postmortem.pb.gz`, leaky)
	if result := finish(t, cmd); result.status != 0 {
		t.Fatalf("%+v", result)
	}
	testenv.Run(t, "sh", "-c", `install -m 644 "$0"/*.pb.gz "$1"`, root, records)
}
