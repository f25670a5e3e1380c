// Package web is the page that shows a profile in a browser, and the routes for scripts beside it.
// It only reads: no route changes a process or serves a file from disk.
package web

import (
	"cmp"
	"compress/gzip"
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// Handler serves the page of a run at /, and its data under /api/.
func Handler(source model.Source) http.Handler { return routes(&viewer{source: source}) }

// FileHandler is Handler for saved files. The parameter file=N chooses one, counted from 0; the
// default is the last.
func FileHandler(files []*model.Profile) http.Handler { return routes(newFileViewer(files)) }

const (
	jsonType = "application/json"
	textType = "text/plain; charset=utf-8"
)

var everything = aggregate.SnapshotOptions{Lifetimes: true, History: true, Resident: true}

func routes(v *viewer) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, request *http.Request) {
		page := newPage(nil)
		w.Header().Set("Content-Security-Policy", page.Policy+"; frame-ancestors 'none'")
		respond(w, request, "text/html; charset=utf-8", page.write)
	})
	mux.Handle("GET /api/page", pageRoute(v.answerDocument))
	mux.Handle("GET /api/change", pageRoute(v.answerChange))

	route := func(path, contentType string, write func(report.Options, io.Writer, *model.Profile, *model.Measure) error) {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, request *http.Request) {
			r, measure, err := v.choose(request)
			if err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
				return
			}
			options := report.Options{ByThread: scopeOf(request).byThread}
			respond(w, request, contentType, func(w io.Writer) error { return write(options, w, r, measure) })
		})
	}
	route("/api/profile", jsonType, report.Options.WriteJSON)
	route("/api/folded", textType, report.Options.WriteFolded)
	route("/api/lifetimes", jsonType, func(o report.Options, w io.Writer, r *model.Profile, _ *model.Measure) error {
		return o.WriteJSON(w, r, model.ShortLived)
	})
	route("/api/suspects", jsonType, func(_ report.Options, w io.Writer, r *model.Profile, _ *model.Measure) error {
		return report.WriteSuspects(w, r)
	})
	return mux
}

func scopeOf(request *http.Request) scope {
	return scope{request.FormValue("file"), request.FormValue("pid"), request.FormValue("thread"), request.FormValue("by") == "thread"}
}

// choose applies a script's parameters: file, pid, thread and measure.
func (v *viewer) choose(request *http.Request) (*model.Profile, *model.Measure, error) {
	s := scopeOf(request)
	r, err := v.whole(cmp.Or(s.file, strconv.Itoa(len(v.files)-1)), aggregate.SnapshotOptions{Lifetimes: true, Resident: true})
	if err == nil {
		r, err = s.narrow(r)
	}
	if err != nil {
		return nil, nil, err
	}
	measure, err := r.Measure(request.FormValue("measure"))
	return r, measure, err
}

// pageRoute answers the page. What an old link asks for may be gone, which is an answer too, for the reader.
type pageRoute func(*http.Request, *dictionary) (any, error)

func (answer pageRoute) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	stacks, began := newDictionary(), time.Now()
	found, err := answer(request, stacks)
	body := map[string]any{"answer": found, "stacks": stacks, "took": time.Since(began).Milliseconds()}
	if err != nil {
		body = map[string]any{"missing": err.Error() + "."}
	}
	respond(w, request, jsonType, func(w io.Writer) error { return json.NewEncoder(w).Encode(body) })
}

func (v *viewer) answerDocument(request *http.Request, stacks *dictionary) (any, error) {
	s := scopeOf(request)
	whole, err := v.whole(s.file, everything)
	if err != nil {
		return nil, err
	}
	part, err := s.narrow(whole)
	if err != nil {
		return nil, err
	}
	d := v.document(whole, part, s, stacks)
	for _, measure := range timedMeasures {
		if t := v.momentsOf(whole, part, s, measure).timeline(); t != nil {
			d.Timelines[measure.Name] = t
		}
	}
	return d, nil
}

func (v *viewer) answerChange(request *http.Request, stacks *dictionary) (any, error) {
	s := scopeOf(request)
	whole, err := v.whole(s.file, aggregate.SnapshotOptions{History: true, Resident: true})
	if err != nil {
		return nil, err
	}
	part, err := s.narrow(whole)
	if err != nil {
		return nil, err
	}
	measure, err := (&model.Profile{Measures: timedMeasures}).Measure(request.FormValue("measure"))
	if err != nil {
		return nil, err
	}
	return v.momentsOf(whole, part, s, measure).change(request.FormValue("from"), request.FormValue("to"), s.byThread, stacks)
}

func respond(w http.ResponseWriter, request *http.Request, contentType string, write func(io.Writer) error) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	var body io.Writer = w
	if strings.Contains(request.Header.Get("Accept-Encoding"), "gzip") {
		w.Header().Set("Content-Encoding", "gzip")
		// Only a bad level is an error, and Close fails only if the client has gone.
		zipped, _ := gzip.NewWriterLevel(w, gzip.BestSpeed)
		defer zipped.Close()
		body = zipped
	}
	if err := write(body); err != nil {
		// The status has gone out. Only a broken connection tells the client that the body is not whole.
		panic(http.ErrAbortHandler)
	}
}
