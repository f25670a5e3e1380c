package human

import "testing"

func TestTextKeepsNamesAsText(t *testing.T) {
	for name, want := range map[string]string{
		"vector<int>::größe": "vector<int>::größe",
		"a\x1b[2Jb\n":        `a\x1b[2Jb\n`,
		"\u202egpj.exe":      `\u202egpj.exe`,
		"bad\xff":            "bad\ufffd",
	} {
		if got := Text(name); got != want {
			t.Errorf("Text(%q) = %q, want %q", name, got, want)
		}
	}
}

func TestBytes(t *testing.T) {
	for n, want := range map[float64]string{-0.2: "0 B", 1536: "1.5 KiB", -20 << 20: "-20 MiB"} {
		if got := Bytes(n); got != want {
			t.Errorf("Bytes(%v) = %q, want %q", n, got, want)
		}
	}
}
