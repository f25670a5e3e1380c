# Benchmarks, the soak and trials on real programs. The Makefile at the top includes this file.
# They print Markdown, and need root. Timings mean something only on an idle machine.

# The trials need Node.js 26 on the PATH, and fail with an older one, such as Debian 12's.

# PARTS is a pattern for `go test -run`, such as Pair, Inline/redis or Host/500.
PARTS ?=
SCALE ?= 1
SOAK ?= 20m
# The folders of the JDKs whose frames the trials check, with colons between.
JDKS ?= $(shell realpath -qe /usr/lib/jvm/*/bin/java | sort -u | sed 's,/bin/java$$,,' | paste -sd:)

# $(call measure,PARTS,FLAGS) builds as the user, and runs as root.
define measure
go test -c -o build/bench.test ./test/bench
cd test/bench && $(SUDO) env HOME="$$HOME" MEMRAY_PYTHON="$$MEMRAY_PYTHON" PATH="$$PATH:/usr/sbin" \
	"$(CURDIR)/build/bench.test" -allocprof "$(CURDIR)/allocprof" -scale $(SCALE) -test.run '$(or $(PARTS),$(1))' $(2)
endef

.PHONY: bench bench-host soak trials bench-deps

bench bench-host soak trials: bench-deps
bench-deps: deps
	@$(SUDO) .ci/install python3-numpy bpftrace heaptrack jq wrk postgresql mariadb-server-core mariadb-client-core

bench: build ## Measure the cost to one process, beside other profilers (PARTS=Pair|Programs|Inline|Pages|Userspace|Throughput, SCALE)
	$(call measure,Pair|Programs|Inline|Pages|Userspace|Throughput)

bench-host: build ## Measure -all on private hosts of 50, 500 and 5,000 processes (PARTS=Host|Links, SCALE)
	$(call measure,Host|Links)

soak: build ## Run -all under churn and faults, and check memory, files and losses (SOAK=20m)
	$(call measure,Soak,-soak $(SOAK))

trials: build ## Profile real servers and runtimes, and rate their stacks and their account of RSS
	$(call measure,Trials)
	$(if $(PARTS),,$(AS_ROOT) ALLOCPROF_JDKS="$(JDKS)" go test -count 1 -v -run Java ./test/e2e)
