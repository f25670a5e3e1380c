# `make package` fills in the variables, and STAGE with what `make install PREFIX=/usr` would.
name: allocprof
arch: ${ARCH}
version: ${PACKAGE_VERSION}
section: devel
maintainer: The allocprof authors
homepage: https://github.com/allocprof/allocprof
description: |-
  Sampling heap profiler for native Linux programs
  Shows which stacks allocate and hold memory, in one process or on a whole
  host, and feeds Prometheus, Pyroscope and Parca.
depends: [util-linux]
contents:
  - {src: "${STAGE}/usr", dst: /usr, type: tree, expand: true}
  - {src: deploy/systemd/allocprof.default, dst: /etc/default/allocprof, type: config|noreplace, file_info: {mode: 0644}}
scripts:
  postinstall: deploy/packaging/postinstall.sh
  preremove: deploy/packaging/preremove.sh
