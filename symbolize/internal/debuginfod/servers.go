package debuginfod

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
)

// Skipped is an entry of DEBUGINFOD_URLS that is not asked.
type Skipped struct {
	// Server is its URL, without the password.
	Server string
	Err    error
}

// Servers reads the words of DEBUGINFOD_URLS, as debuginfod-client-config(7) defines them. A tag
// sets the policy for the URLs up to the next tag. We verify no IMA signature, so only ima:ignore
// can be met.
func Servers(words []string) (urls []string, skipped []Skipped) {
	policy := "ima:ignore"
	for _, word := range words {
		if strings.HasPrefix(word, "ima:") {
			policy = word
			continue
		}
		if word == "" {
			continue
		}
		if !strings.Contains(word, ":/") {
			word = "http://" + word // as elfutils' client takes it
		}
		parsed, err := url.Parse(word)
		switch {
		case err != nil:
			skipped = append(skipped, Skipped{"", fmt.Errorf("DEBUGINFOD_URLS holds a malformed URL: %w", errors.Unwrap(err))})
		case parsed.Scheme != "http" && parsed.Scheme != "https" && parsed.Scheme != "file":
			skipped = append(skipped, Skipped{parsed.Redacted(), errors.New("use an http, https or file URL in DEBUGINFOD_URLS")})
		case policy != "ima:ignore":
			skipped = append(skipped, Skipped{parsed.Redacted(),
				fmt.Errorf("it follows %s, and allocprof verifies no signatures: to trust it without, put it after ima:ignore in DEBUGINFOD_URLS", policy)})
		default:
			urls = append(urls, word)
		}
	}
	return urls, skipped
}
