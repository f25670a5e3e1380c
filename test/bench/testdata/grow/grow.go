// Grow is a web service that keeps every answer, and its own client.
package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
)

var answers [][]byte

func main() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		answers = append(answers, bytes.Repeat([]byte("x"), 30000))
		w.Write(answers[len(answers)-1])
	}))
	fmt.Println("ready")
	os.Stdin.Read(make([]byte, 1))
	for range 8000 {
		if response, err := http.Get(server.URL); err == nil {
			io.Copy(io.Discard, response.Body)
			response.Body.Close()
		}
	}
	fmt.Println("done")
	os.Stdin.Read(make([]byte, 1))
}
