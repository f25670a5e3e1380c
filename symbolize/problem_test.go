package symbolize

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func wantEffect(t *testing.T, s *Symbolizer, text string) {
	t.Helper()
	if problems := s.Status().Problems; len(problems) != 1 || !strings.Contains(problems[0].Effect(), text) {
		t.Errorf("got problems %v, want one with the effect %q", problems, text)
	}
}

func TestDebuginfodTagsAndFileURLs(t *testing.T) {
	program, folder := buildStore(t, "-Wl,--build-id"), t.TempDir()
	stripped, debug := split(t, program)
	install(t, debug, folder+"/buildid/"+openELF(t, program).BuildID+"/debuginfo")
	enforced := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("a server was asked whose signatures must be verified")
	}))
	defer enforced.Close()

	s := newSymbolizer(t, "", "file://"+t.TempDir(), "ima:enforcing", enforced.URL, "ima:ignore", "file://"+folder)
	key, call := add(t, s, stripped, ""), callOf(t, program, "malloc")
	s.Resolve(key, call)
	s.Wait(t.Context())
	wantFunctions(t, s.Resolve(key, call), storeFrames...)
	wantProblem(t, s, "ima:enforcing")
	wantEffect(t, s, "server is not asked")
}

func TestDownloadOfOtherCodeIsNotUsed(t *testing.T) {
	const id = "-Wl,--build-id=0x01234567"
	program, folder := buildStore(t, id), t.TempDir()
	stripped, _ := split(t, program)
	install(t, buildStore(t, id+" -O0"), folder+"/buildid/01234567/debuginfo")
	s := newSymbolizer(t, "file://"+folder)
	key, call := add(t, s, stripped, ""), callOf(t, program, "malloc")
	s.Resolve(key, call)
	s.Wait(t.Context())
	wantFunctions(t, s.Resolve(key, call))
	wantEffect(t, s, "a debug file cannot be used")
}

func TestZeroValues(t *testing.T) {
	for want, use := range map[string]func(*Symbolizer){
		"without its Contents":  func(s *Symbolizer) { s.Add(File{}) },
		"its Contents or Size":  func(s *Symbolizer) { s.Add(File{Size: 100}) },
		"a function to open it": func(s *Symbolizer) { s.AddPerfMap("", nil) },
		"":                      func(s *Symbolizer) { s.Retire("", nil, nil) },
	} {
		s := New(Options{})
		use(s)
		wantFunctions(t, s.Resolve("", 0))
		wantProblem(t, s, want)
		s.Close()
	}
}

func TestSavedNamesHaveALimit(t *testing.T) {
	program := buildStore(t, "")
	s, call := newSymbolizer(t), callOf(t, program, "malloc")
	retire := func() string {
		key, done := add(t, s, program, ""), make(chan struct{})
		s.Retire(key, []uint64{call}, func() { close(done) })
		<-done
		return key
	}
	key := retire()
	wantFunctions(t, s.Resolve(key, call), storeFrames...)
	wantFunctions(t, s.Resolve(key, call+1))
	s.Remove(key)
	if left := s.savedBytes.Swap(maxSavedBytes); left != 0 {
		t.Errorf("%d bytes are still counted", left)
	}
	wantFunctions(t, s.Resolve(retire(), call))
	wantEffect(t, s, "lost their names")
}
