package job

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAProgramThatCannotRunGetsItsOwnRemedy(t *testing.T) {
	folder := t.TempDir()
	text := filepath.Join(folder, "text")
	if err := os.WriteFile(text, nil, 0o644); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"no-such-program": "sudo resets PATH",
		folder:            "not a folder",
		text:              "chmod +x",
		text + "2":        "text2: no such file or directory: check the path",
	} {
		if _, err := LookPath(name); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}
