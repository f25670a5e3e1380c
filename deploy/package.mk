# Installing and packaging. The Makefile at the top includes this file.

PREFIX ?= /usr/local
DIST ?= dist
ARCHES ?= amd64 arm64
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

# A package's version starts with a digit, and a commit after a tag must sort after the tag.
PACKAGE_VERSION = $(shell echo '$(VERSION)' | sed -E 's/^v//; s/-([0-9]+)-g/+\1.g/; /^[0-9]+\./!s/^/0.0.0+g/; s/-dirty/.dirty/')
NATIVE_ARCH = $(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m)))
NFPM_VERSION = v2.49.1
NFPM = build/nfpm-$(NFPM_VERSION)/nfpm

# $(call lay_out,BINARY,ARCH,PREFIX,FOLDER) fills FOLDER with what belongs under PREFIX.
define lay_out
install -D -m 755 $(1) "$(4)/bin/allocprof"
install -D -m 644 internal/hook/inline/liballocprof_$(2).so "$(4)/lib/allocprof/liballocprof.so"
install -D -m 644 docs/allocprof.1 "$(4)/share/man/man1/allocprof.1"
install -D -m 644 internal/ui/web/third_party/d3-flame-graph/LICENSE "$(4)/share/allocprof/LICENSE.d3-flame-graph"
install -D -m 644 -t "$(4)/share/allocprof/systemd" deploy/systemd/*.conf
sed 's|=/usr/bin/|=$(3)/bin/|' deploy/systemd/allocprof.service | install -D -m 644 /dev/stdin "$(4)/lib/systemd/system/allocprof.service"
endef

.PHONY: install uninstall package

# Under sudo, Go is often not on the PATH: then the binary from an earlier `make` is installed.
install: $(if $(shell command -v go 2>/dev/null),build) ## Install the binary, man page, hook library and unit (PREFIX, DESTDIR)
	$(call lay_out,allocprof,$(NATIVE_ARCH),$(PREFIX),$(DESTDIR)$(PREFIX))

uninstall: ## Remove what install put there
	cd "$(DESTDIR)$(PREFIX)" && rm -rf bin/allocprof lib/allocprof share/allocprof share/man/man1/allocprof.1 lib/systemd/system/allocprof.service

package: $(addprefix package-,$(ARCHES)) ## Build a .deb, an .rpm and a tarball for each of ARCHES, into dist/
	cd "$(DIST)" && sha256sum allocprof[-_]* >SHA256SUMS

package-%: STAGE = $(DIST)/stage-$*
package-%: TARBALL = allocprof-$(PACKAGE_VERSION)-linux-$*
package-%: $(NFPM)
	rm -rf "$(STAGE)"
	GOOS=linux GOARCH=$* go build -ldflags '-X main.version=$(VERSION)' -o "$(STAGE)/allocprof" ./cmd/allocprof
	$(call lay_out,"$(STAGE)/allocprof",$*,/usr/local,$(STAGE)/$(TARBALL))
	tar -C "$(STAGE)" --owner=0 --group=0 --sort=name -czf "$(DIST)/$(TARBALL).tar.gz" $(TARBALL)
	$(call lay_out,"$(STAGE)/allocprof",$*,/usr,$(STAGE)/usr)
	gzip -9n "$(STAGE)/usr/share/man/man1/allocprof.1"
	for format in deb rpm; do ARCH=$* PACKAGE_VERSION=$(PACKAGE_VERSION) STAGE="$(STAGE)" \
		$(NFPM) package --config deploy/packaging/nfpm.yaml --packager $$format --target "$(DIST)" || exit; done
	rm -rf "$(STAGE)"

# With a version, `go install` leaves our go.mod alone.
$(NFPM):
	GOBIN="$(abspath $(@D))" go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
