package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var (
	releaseLine    = regexp.MustCompile(`(?m)^ok +kernel +(Linux \S+)`)
	mechanismsLine = regexp.MustCompile(`(?m)^ok +uprobes +attach by (.*)$`)
	resultLine     = regexp.MustCompile(`(?m)_test\.go:\d+: result: (.*)$`)
	outcomeLine    = regexp.MustCompile(`(?m)--- (PASS|FAIL|SKIP): (\S+)`)
)

// judge reads a guest's console. A test that was skipped, or never ran, is a failure.
func judge(console, wantedMechanisms string, suites []suite) (summary string, err error) {
	fail := func(format string, args ...any) { err = errors.Join(err, fmt.Errorf(format, args...)) }
	first := func(line *regexp.Regexp) string { return append(line.FindStringSubmatch(console), "", "")[1] }
	if !strings.Contains(console, "guest: finished with status 0\n") {
		fail("the guest did not finish well")
	}
	if found := first(mechanismsLine); found != wantedMechanisms {
		fail("allocprof would attach by %q, want %q", found, wantedMechanisms)
	}
	var ran []string
	for _, outcome := range outcomeLine.FindAllStringSubmatch(console, -1) {
		if ran = append(ran, outcome[2]); outcome[1] != "PASS" {
			fail("%s %s", outcome[1], outcome[2])
		}
	}
	for _, s := range suites {
		for _, pattern := range s.patterns {
			if !slices.ContainsFunc(ran, func(test string) bool { return selects(pattern, test) }) {
				fail("no test of %s ran that matches %s", s.folder, pattern)
			}
		}
	}
	return fmt.Sprintf("%d tests and subtests on %s, attaching by %s", len(ran), first(releaseLine), wantedMechanisms), err
}

// selects matches a pattern against a test's name level by level, as `go test -run` does.
func selects(pattern, test string) bool {
	levels, names := strings.Split(pattern, "/"), strings.Split(test, "/")
	return len(names) >= len(levels) && slices.EqualFunc(levels, names[:len(levels)], func(level, name string) bool {
		matched, _ := regexp.MatchString(level, name)
		return matched
	})
}
