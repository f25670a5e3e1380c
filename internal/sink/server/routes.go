package server

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

// healthTimeout is how long the profiler may take to report on itself before it counts as hung.
const healthTimeout = 5 * time.Second

type routes struct {
	*http.ServeMux
	Content
	server   *Server
	registry *prometheus.Registry
	refused  prometheus.Counter
	profiles queue
	// waiting holds a token for each ?seconds=N.
	waiting chan struct{}
}

func newRoutes(server *Server, content Content, heap prometheus.Collector) (*routes, error) {
	r := &routes{
		ServeMux: http.NewServeMux(), Content: content, server: server, registry: prometheus.NewRegistry(),
		profiles: newQueue(), waiting: make(chan struct{}, maxWaiting),
		refused: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "allocprof_http_refused_total", Help: "Requests that were refused, as too many were under way.",
		}),
	}
	version := prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "allocprof_build_info", Help: "The version of allocprof.", ConstLabels: prometheus.Labels{"version": content.Version},
	})
	version.Set(1)
	r.registry.MustRegister(heap)
	labelled := prometheus.WrapRegistererWith(server.options.Labels, r.registry)
	own := []prometheus.Collector{
		r.refused, server.listener.dropped, version, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	}
	for _, collector := range append(own, content.Collectors...) {
		if err := labelled.Register(collector); err != nil {
			return nil, fmt.Errorf("register metrics: %w", err)
		}
	}

	// Scrapes have a queue of their own, so that slow profiles and pages leave no hole in the metrics.
	scrapes := newQueue()
	r.Handle("GET /metrics", r.queued(scrapes, http.HandlerFunc(r.metrics)))
	for name, shown := range map[string]*model.Measure{"heap": model.Live, "allocs": model.Allocated, "resident": model.Resident} {
		r.Handle("GET /debug/pprof/"+name, handler(func(w http.ResponseWriter, request *http.Request) error {
			return r.profile(w, request, name, shown)
		}))
	}
	r.Handle("GET /snapshot", handler(r.snapshot))
	r.HandleFunc("GET /debug/pprof/", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "allocprof has /debug/pprof/heap, /debug/pprof/allocs and /debug/pprof/resident", http.StatusNotFound)
	})
	r.Handle("GET /discovery", r.queued(scrapes, http.HandlerFunc(r.discovery)))
	r.Handle("GET /-/healthy", http.TimeoutHandler(handler(r.healthy), healthTimeout, "the profiler does not answer\n"))
	r.Handle("GET /-/ready", handler(r.ready))
	if content.UI != nil {
		r.Handle("GET /", r.queued(newQueue(), content.UI))
	}
	return r, nil
}

// refusal is an error with an HTTP status.
type refusal struct {
	status int
	reason string
}

func (r *refusal) Error() string { return r.reason }

func refuse(status int, format string, args ...any) error {
	return &refusal{status, fmt.Sprintf(format, args...)}
}

// handler returns its error before it has written anything.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	err := h(w, request)
	if err == nil {
		return
	}
	status := http.StatusInternalServerError
	if r, ok := err.(*refusal); ok {
		status = r.status
	}
	// With this header, go tool pprof shows the text.
	w.Header().Set("X-Go-Pprof", "1")
	http.Error(w, err.Error(), status)
}

func (r *routes) healthy(w http.ResponseWriter, _ *http.Request) error {
	if r.Healthy != nil {
		if err := r.Healthy(); err != nil {
			return refuse(http.StatusServiceUnavailable, "%v", err)
		}
	}
	fmt.Fprintln(w, "healthy")
	return nil
}

func (r *routes) ready(w http.ResponseWriter, _ *http.Request) error {
	if !r.server.ready.Load() {
		return refuse(http.StatusServiceUnavailable, "not attached")
	}
	fmt.Fprintln(w, "ready")
	return nil
}

func (r *routes) metrics(w http.ResponseWriter, request *http.Request) {
	var gatherer prometheus.Gatherer = r.registry
	if service := request.URL.Query().Get("service"); service != "" {
		gatherer = prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
			families, err := r.registry.Gather()
			return onlyService(families, service), err
		})
	}
	errorLog := slog.NewLogLogger(r.server.options.Logger.Handler(), slog.LevelWarn)
	promhttp.HandlerFor(gatherer, promhttp.HandlerOpts{ErrorLog: errorLog}).ServeHTTP(w, request)
}

// onlyService keeps one service's series and the names of their stacks, so that nothing counts
// twice when each service is a target.
func onlyService(families []*dto.MetricFamily, service string) []*dto.MetricFamily {
	labelsOf := func(metric *dto.Metric) labelset.Set {
		set := labelset.Set{}
		for _, pair := range metric.Label {
			set[pair.GetName()] = pair.GetValue()
		}
		return set
	}
	// Families are sorted by name, so those that use stacks come before allocprof_stack_info.
	stacks := map[string]bool{}
	return slices.DeleteFunc(families, func(family *dto.MetricFamily) bool {
		family.Metric = slices.DeleteFunc(family.Metric, func(metric *dto.Metric) bool {
			labels := labelsOf(metric)
			if family.GetName() == "allocprof_stack_info" {
				return !stacks[labels["stack_id"]]
			}
			mine := labels["comm"] != "" && labels.Service() == service
			stacks[labels["stack_id"]] = stacks[labels["stack_id"]] || mine
			return !mine
		})
		return len(family.Metric) == 0
	})
}

// discovery lists each profiled service as a target, in Prometheus's HTTP service discovery format.
func (r *routes) discovery(w http.ResponseWriter, request *http.Request) {
	type target struct {
		Targets []string          `json:"targets"`
		Labels  map[string]string `json:"labels"`
	}
	services := map[string]bool{}
	for _, process := range r.Source.Health().Targets {
		if process.Skipped == "" {
			services[labelset.Of(process.ProcessInfo, r.server.options.Labels).Service()] = true
		}
	}
	scheme := "http"
	if request.TLS != nil {
		scheme = "https"
	}
	targets := []target{}
	for _, service := range slices.Sorted(maps.Keys(services)) {
		targets = append(targets, target{[]string{request.Host}, map[string]string{
			"service_name": service, "__scheme__": scheme, "__param_service": service, "__param_merge": "1",
		}})
	}
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(targets)
}
