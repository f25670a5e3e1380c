package web

import (
	"crypto/rand"
	"embed"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"html/template"
	"io"
	"io/fs"
	"sync"
)

var (
	//go:embed page
	pageFiles embed.FS
	//go:embed third_party/d3-flame-graph/bundle.js
	flameGraph []byte
	//go:embed third_party/d3-flame-graph/LICENSE
	flameGraphLicence string
)

// page fills page/index.html. Served or saved, it is one file: its modules are data URLs in an
// import map, which inherit the nonce of the script that imports them.
type page struct {
	*assets
	Nonce, Policy string
	// Answers is nil in a page that asks the server.
	Answers *savedAnswers
}

func newPage(answers *savedAnswers) page {
	nonce, connect := rand.Text(), "'none'"
	if answers == nil {
		connect = "'self'"
	}
	policy := fmt.Sprintf("default-src 'none'; script-src 'nonce-%s'; style-src 'nonce-%[1]s'; connect-src %s; "+
		"img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'", nonce, connect)
	return page{loadAssets(), nonce, policy, answers}
}

func (p page) write(w io.Writer) error { return p.template.Execute(w, p) }

type assets struct {
	template *template.Template
	Style    template.CSS
	// ImportMap is JSON, in a kind of script that html/template takes for text.
	ImportMap template.HTML
	Licence   string
}

var loadAssets = sync.OnceValue(func() *assets {
	loaded := &assets{
		template: template.Must(template.ParseFS(pageFiles, "page/index.html")),
		Licence:  flameGraphLicence,
	}
	modules := map[string]string{"d3-flame-graph": moduleURL("d3-flame-graph", flameGraph)}
	eachFile("page/*.js", func(name string, source []byte) { modules[name] = moduleURL(name, source) })
	// A map of strings always encodes.
	importMap, _ := json.Marshal(map[string]any{"imports": modules})
	loaded.ImportMap = template.HTML(importMap)
	eachFile("page/*.css", func(_ string, source []byte) { loaded.Style += template.CSS(source) })
	return loaded
})

// eachFile visits embedded files, which cannot fail to be read.
func eachFile(pattern string, visit func(name string, contents []byte)) {
	names, _ := fs.Glob(pageFiles, pattern)
	for _, name := range names {
		contents, _ := pageFiles.ReadFile(name)
		visit(name, contents)
	}
}

func moduleURL(name string, source []byte) string {
	named := fmt.Appendf(nil, "%s\n//# sourceURL=%s", source, name)
	return "data:text/javascript;base64," + base64.StdEncoding.EncodeToString(named)
}
