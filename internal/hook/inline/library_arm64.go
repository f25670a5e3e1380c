package inline

import _ "embed"

//go:embed liballocprof_arm64.so
var embedded []byte
