package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestAlertsWithPromtool(t *testing.T) {
	testenv.Run(t, "promtool", "check", "config", deployFolder+"prometheus/prometheus.yml")
	testenv.Run(t, "promtool", "test", "rules", deployFolder+"prometheus/alerts_test.yml")
}

// hasten turns every hour in a Prometheus file into 4 s.
func hasten(text string) string {
	return regexp.MustCompile(`\b\d+[smh]\b`).ReplaceAllStringFunc(text, func(word string) string {
		duration, _ := time.ParseDuration(word)
		return fmt.Sprintf("%dms", max(duration/900, 250*time.Millisecond).Milliseconds())
	})
}

// fleetPrometheus is a real Prometheus with the shipped configuration and alerts, hastened.
type fleetPrometheus struct{ address string }

func startFleetPrometheus(t *testing.T, hosts ...*fleetHost) fleetPrometheus {
	var targets []string
	for _, h := range hosts {
		targets = append(targets, h.address)
	}
	folder, address := t.TempDir(), testenv.FreeAddress(t)
	for _, name := range []string{"prometheus.yml", "alerts.yml"} {
		text := hasten(textOf(t, deployFolder+"prometheus/"+name))
		os.WriteFile(filepath.Join(folder, name), []byte(strings.Replace(text, "localhost:9484", strings.Join(targets, `", "`), 1)), 0o644)
	}
	server := exec.Command(testenv.Tool(t, "prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data",
		"--web.listen-address="+address, "--log.level=error")
	server.Dir, server.Stderr = folder, os.Stderr
	testenv.Start(t, server)
	testenv.Watch(t, server, func() string { return "its messages are above" })
	return fleetPrometheus{address}
}

// await returns the labels of each series, once a query gives at least so many.
func (p fleetPrometheus) await(t *testing.T, least int, query string) (series []map[string]string) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("%d series from %s", least, query), func() bool {
		var answer struct {
			Error string
			Data  struct {
				Result []struct{ Metric map[string]string }
			}
		}
		json.Unmarshal(fetchIfUp("http://"+p.address+"/api/v1/query?query="+url.QueryEscape(query)), &answer)
		if answer.Error != "" {
			t.Fatalf("%s: %s", query, answer.Error)
		}
		series = nil
		for _, result := range answer.Data.Result {
			series = append(series, result.Metric)
		}
		return len(series) >= least
	})
	return series
}

func TestTwoHostsAndOnePrometheus(t *testing.T) {
	testenv.Root(t)
	store := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(store.Close)
	service := buildService(t)
	var hosts []*fleetHost
	// The hosts differ in all that must not matter: addresses, inodes, PIDs, and the program's path.
	for _, place := range []string{"mkdir /opt; cd /opt", "mkdir -p /srv/shop; cd /srv/shop; /bin/true"} {
		h := newFleetHost(t, service, place+`; cp /service shop; cp /service backup
			./shop & ./backup &
			/allocprof -all -listen $ADDRESS -exclude backup -label region=eu -push-every 1s -push `+store.URL)
		testenv.Start(t, h.Cmd)
		hosts = append(hosts, h)
	}
	prometheus := startFleetPrometheus(t, hosts...)

	t.Run("the leak has one stack_id and fires on both", func(t *testing.T) {
		alerts := prometheus.await(t, 2, `ALERTS{alertname="AllocprofLeak", alertstate="firing"}`)
		for _, alert := range alerts {
			if alert["function"] != "forget_session" || alert["comm"] != "shop" || alert["region"] != "eu" {
				t.Errorf("an alert for %v", alert)
			}
		}
		if a, b := alerts[0], alerts[1]; len(alerts) != 2 || a["instance"] == b["instance"] {
			t.Errorf("want one alert on each of two hosts, got %v", alerts)
		}
		prometheus.await(t, 1, `count by (stack_id) (allocprof_stack_info{stack=~".*main;forget_session"}) == 2`)
		prometheus.await(t, 2, `allocprof_skipped_processes{comm="backup", reason=~"excluded.*"}`)
	})

	t.Run("every series that an alert reads exists", func(t *testing.T) {
		selectors := regexp.MustCompile(`\b(allocprof_\w+|up)(\{[^}%]*\})?`).FindAllString(textOf(t, deployFolder+"prometheus/alerts.yml"), -1)
		if len(selectors) == 0 {
			t.Fatal("the alerts read no series")
		}
		for _, selector := range selectors {
			prometheus.await(t, 2, selector)
		}
	})

	t.Run("every query of the dashboard gives series with the labels that it shows", func(t *testing.T) {
		var dashboard struct {
			Templating struct{ List []struct{ Query string } }
			Panels     []struct {
				Targets []struct{ Expr, LegendFormat string }
			}
		}
		if err := json.Unmarshal([]byte(textOf(t, deployFolder+"grafana/dashboard.json")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
			t.Fatalf("no panels: %v", err)
		}
		fill := strings.NewReplacer("$instance", ".*", "$service", "shop", "$__rate_interval", "1m", "$__range", "1h").Replace
		queries := 0
		check := func(query, label string) {
			queries++
			if series := prometheus.await(t, 1, fill(query))[0]; label != "" && series[label] == "" {
				t.Errorf("%s gives %v, without %s", query, series, label)
			}
		}
		for _, panel := range dashboard.Panels {
			for _, target := range panel.Targets {
				label, _, _ := strings.Cut(strings.TrimPrefix(target.LegendFormat, "{{"), "}}")
				check(target.Expr, label)
			}
		}
		if queries == 0 || len(dashboard.Templating.List) < 2 {
			t.Fatalf("the dashboard has %d queries and %d variables", queries, len(dashboard.Templating.List))
		}
		for _, variable := range dashboard.Templating.List[1:] { // the first is the data source
			call := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).FindStringSubmatch(variable.Query)
			check(call[1], call[2])
		}
	})
}
