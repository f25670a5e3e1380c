package inline

import _ "embed"

//go:embed liballocprof_amd64.so
var embedded []byte
