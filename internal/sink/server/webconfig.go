package server

import (
	"bytes"
	"errors"
	"io"
	"log"
	"net/http"
	"os"

	"github.com/prometheus/exporter-toolkit/web"
	"go.yaml.in/yaml/v2"
)

// reloadFailure starts the log line about a web config that has become invalid.
const reloadFailure = "reload web config"

// checkWebConfig also refuses a file that the toolkit would serve to anyone by mistake, such as one
// whose secret failed to render.
func checkWebConfig(path string) error {
	if err := web.Validate(path); err != nil || path == "" {
		return err
	}
	_, err := loadProtectiveConfig(path)
	return err
}

// loadProtectiveConfig returns an error if the file has an empty basic_auth_users, or protects nothing.
func loadProtectiveConfig(path string) (*web.Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	// Config cannot tell an absent key from a null one.
	var config web.Config
	hasUsersKey, err := containsKey(text, "basic_auth_users")
	if err := errors.Join(err, yaml.Unmarshal(text, &config)); err != nil {
		return nil, err
	}
	switch {
	case len(config.Users) > 0:
	case hasUsersKey:
		return nil, errors.New("basic_auth_users is empty, or follows a `---` line, so no password would be required: add a user, or remove the key")
	case !config.TLSConfig.IsEnabled():
		return nil, errors.New("it sets neither TLS nor a user")
	}
	return &config, nil
}

// containsKey searches the top level of every YAML document in text, though the toolkit reads only the first.
func containsKey(text []byte, key string) (bool, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var document map[string]any
		err := decoder.Decode(&document)
		if err == io.EOF {
			return false, nil
		}
		if _, found := document[key]; found || err != nil {
			return found, err
		}
	}
}

// requireProtectiveConfig repeats the check of the web config for each request. The toolkit rereads the file before
// it calls next, and requires no password of a request if the file has become empty.
func requireProtectiveConfig(path string, errorLog *log.Logger, next http.Handler) http.Handler {
	return handler(func(w http.ResponseWriter, request *http.Request) error {
		config, err := loadProtectiveConfig(path)
		if err != nil {
			errorLog.Printf("%s %s: %v", reloadFailure, path, err)
			return errors.New("the web config is invalid: see allocprof's log")
		}
		// The toolkit may have read the file while it was being rewritten, and TLS cannot start late.
		user, _, _ := request.BasicAuth()
		_, isKnownUser := config.Users[user]
		if !isKnownUser && (len(config.Users) > 0 || request.TLS == nil) {
			return refuse(http.StatusServiceUnavailable, "the web config has changed: retry, or restart allocprof if it now enables TLS")
		}
		next.ServeHTTP(w, request)
		return nil
	})
}
