package push

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/allocprof/allocprof/internal/base/human"
)

const (
	requestTimeout = 30 * time.Second
	maxAnswerBytes = 64 << 10
)

// client posts requests, with the credentials.
type client struct {
	options  Options
	endpoint string
	http     *http.Client
}

func newClient(options Options) (*client, error) {
	// The URL may hold a password, so no message here repeats it.
	base, err := url.Parse(options.URL)
	switch {
	case err != nil || base.Host == "" || base.Scheme != "http" && base.Scheme != "https":
		return nil, errors.New("push: not an http or https URL: give the server's address, such as http://pyroscope:4040 or http://collector:4318")
	case base.User != nil:
		return nil, errors.New("push: the URL holds credentials, which every user can see in ps: give a user name and a password file")
	case (options.Username == "") != (options.PasswordFile == ""):
		return nil, errors.New("push: basic auth needs both a user name and a password file: give the other too")
	case options.Username != "" && options.TokenFile != "":
		return nil, errors.New("push: both a password and a token are given: leave one out")
	case human.Text(options.Tenant) != options.Tenant:
		return nil, fmt.Errorf("push: tenant %q: use printable characters", options.Tenant)
	}
	path := options.Protocol.path()
	base.Path = strings.TrimSuffix(strings.TrimSuffix(base.Path, "/"), path) + path
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = maxParallel
	c := &client{options: options, endpoint: base.String(), http: &http.Client{
		Transport: transport,
		Timeout:   requestTimeout,
		// A redirect would turn the POST into a GET, whose success means nothing.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	if _, err := c.request(context.Background(), nil); err != nil {
		return nil, fmt.Errorf("push: %w", err)
	}
	return c, nil
}

func (c *client) request(ctx context.Context, body []byte) (*http.Request, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.endpoint, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	c.options.Protocol.setHeaders(request.Header)
	request.Header.Set("User-Agent", "allocprof")
	if c.options.Tenant != "" {
		request.Header.Set("X-Scope-OrgID", c.options.Tenant)
	}
	var secret string
	switch {
	case c.options.PasswordFile != "":
		secret, err = readSecret(c.options.PasswordFile)
		request.SetBasicAuth(c.options.Username, secret)
	case c.options.TokenFile != "":
		secret, err = readSecret(c.options.TokenFile)
		request.Header.Set("Authorization", "Bearer "+secret)
	}
	return request, err
}

func readSecret(path string) (string, error) {
	contents, err := os.ReadFile(path)
	if err != nil {
		return "", fmt.Errorf("%w: give a readable file that holds the secret", err)
	}
	secret := strings.TrimSpace(string(contents))
	if secret == "" || human.Text(secret) != secret {
		return "", fmt.Errorf("read %s: not a secret: put it there alone, on one line", path)
	}
	return secret, nil
}

// outcome is what became of a request.
type outcome struct {
	err error
	// retry is set if the same request may yet succeed, and throttled if the server is up but takes no more for now.
	retry, throttled bool
	// wait is the delay that the server asked for, if any.
	wait time.Duration
}

func (c *client) send(ctx context.Context, body []byte) outcome {
	request, err := c.request(ctx, body)
	if err != nil {
		return outcome{err: err, retry: true}
	}
	response, err := c.http.Do(request)
	if err != nil {
		return outcome{err: errors.Unwrap(err), retry: true}
	}
	defer response.Body.Close()
	answer, _ := io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes)) // the status decides without it
	seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 16)
	retry, err := c.options.Protocol.judge(response, answer)
	return outcome{err, retry, response.StatusCode == http.StatusTooManyRequests, time.Duration(seconds) * time.Second}
}

// refusal is the error for an answer, with the start of the server's reason.
func refusal(response *http.Response, reason string) error {
	return errors.New(human.Text(strings.TrimSpace(fmt.Sprintf("%s %.512s", response.Status, reason))))
}
