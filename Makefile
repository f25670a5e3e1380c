# One set of flags for builds, tests and linters, so that they share Go's cache.
export CGO_ENABLED := 0
export GOFLAGS := $(strip $(shell go env GOFLAGS 2>/dev/null) -trimpath)

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# Root needs our PATH to find Go.
AS_ROOT := $(SUDO) env "PATH=$(PATH)" CGO_ENABLED=0 "GOFLAGS=$(GOFLAGS)" $(if $(CI),CI=$(CI))
C_SOURCES = $(shell git ls-files '*.c' '*.cc' '*.h')
STATICCHECK := honnef.co/go/tools/cmd/staticcheck@v0.8.2
# Programs written against this commit, and the files that it wrote, keep working.
RELEASE := b63133d

.DEFAULT_GOAL := build
.PHONY: help build demo deps test test-race test-collector release-records lint generate check-generated clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-20s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build ./allocprof; needs only Go
	go build -ldflags '-X main.version=$(VERSION)' -o allocprof ./cmd/allocprof

demo: build ## Build and profile a small leaky program
	@command -v cc >/dev/null || $(SUDO) .ci/install gcc libc6-dev
	mkdir -p build
	cc -O2 -g -o build/leaky docs/examples/leaky.c
	./allocprof -o build/leaky.pb.gz -- build/leaky 10

deps: ## Install the Debian packages that the tests need, if any is missing
	@$(SUDO) .ci/install $$(sed 's/#.*//' .ci/packages)

# The end-to-end tests take longest and mostly wait, so they start first.
test: deps build/glibc/trixie build/allocators/trixie ## Run every test, as root, on this kernel
	$(AS_ROOT) go test -timeout 16m -vet off -p 3 -parallel 4 ./test/e2e work

# The race detector needs cgo. Without libc's resolver and user database, the binary can stay static.
RACE := -race -tags netgo,osusergo
# The packages whose goroutines share state, and the runs of the binary that stir the engine most.
RACE_PACKAGES := . ./aggregate ./exporter ./loader ./symbolize/... ./internal/engine/... ./internal/hook/pages ./internal/sink/... ./internal/stack/codemap ./internal/stack/mmapwatch
RACE_TESTS := TestChildrenHaveHeapsOfTheirOwn/session|TestEachChildOfAForkStorm|TestExecStartsANewHeap|TestAllocatorThatAPreloadedHookMisses|TestHostInjectsOnly|TestHostGivesPages|TestPagesThatProcessesShare|TestPostmortemHasThePages|TestSeveralProcesses

test-race: deps ## Run the tests of concurrent code, and a race-built allocprof end to end (RACE_TESTS=.)
	CGO_ENABLED=1 go build $(RACE) -ldflags '-linkmode external -extldflags -static' -o build/race/allocprof ./cmd/allocprof
	$(AS_ROOT) ALLOCPROF="$(CURDIR)/build/race/allocprof" go test -timeout 12m -count 1 -run '$(RACE_TESTS)' ./test/e2e
	$(AS_ROOT) CGO_ENABLED=1 GORACE=atexit_sleep_ms=0 go test $(RACE) -timeout 12m -vet off $(RACE_PACKAGES)

test-collector: ## Push OTLP to the OpenTelemetry Collector's own receiver, which is slow to compile
	go test -tags collector ./test/collector

release-records: deps ## Remake what the tests know of the release: its API, flags, routes, series and files
	rm -rf build/release
	mkdir -p build/release test/e2e/testdata/release
	git archive $(RELEASE) | tar -x -C build/release
	GOWORK=off go -C build/release build -buildvcs=false -ldflags '-X main.version=$(RELEASE)' -o allocprof ./cmd/allocprof
	$(AS_ROOT) GOWORK=off ALLOCPROF="$(CURDIR)/build/release/allocprof" go -C test test ./e2e -run TestReleased -record "$(CURDIR)/build/release"

# Another release's glibc, for the tests of retainers.
build/glibc/%: | deps
	mkdir -p $(@D)
	.ci/fetch "$(abspath build/fetched-glibc-$*)" $* $$(dpkg --print-architecture) libc6 libc6-dev linux-libc-dev
	mv build/fetched-glibc-$* $@

# The same for other allocators: trixie has mimalloc 3, and bullseye older versions of the other two.
# It follows the glibc, with which it shares apt's lists.
ALLOCATORS_trixie := libmimalloc3
ALLOCATORS_bullseye := libjemalloc2 libtcmalloc-minimal4
build/allocators/%: | build/glibc/trixie
	mkdir -p $(@D)
	.ci/fetch "$(abspath build/fetched-allocators-$*)" $* $$(dpkg --print-architecture) $(ALLOCATORS_$*)
	mv build/fetched-allocators-$* $@

lint: deps ## Check formatting, and run vet and staticcheck for both architectures
	@unformatted=$$(gofmt -l $$(git ls-files "*.go")); test -z "$$unformatted" || { echo "run gofmt -w on: $$unformatted"; exit 1; }
	clang-format-19 --dry-run -Werror $(C_SOURCES)
	go mod tidy -diff
	go -C test mod tidy -diff
	go vet work
	GOARCH=arm64 go vet $(addprefix ./,$(sort $(dir $(shell git ls-files '*_arm64*.go'))))
	go run $(STATICCHECK) work

generate: deps ## Rebuild the BPF objects and the inline hook's library
	go generate ./...

check-generated: generate ## Fail if a committed object is not what its source gives
	git diff --exit-code --stat -- '*/bpf_*' '*.so'

clean: ## Remove what the other targets made
	rm -rf allocprof build dist

include deploy/package.mk test/kerneltest/kernels.mk test/bench/bench.mk
