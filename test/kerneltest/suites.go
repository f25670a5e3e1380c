package main

// suite is some of one package's tests. Each pattern, a regexp as for `go test -run`, must match one.
type suite struct {
	folder   string
	patterns []string
}

// lockdownSuite must be a guest's last, since lockdown lasts until the next boot.
var lockdownSuite = suite{"test/e2e", []string{"TestGuestLockdown"}}

// shortSuites has one test of each way in which allocprof meets the kernel. An emulated allocprof
// takes seconds to start, and CI has three guests.
func (k kernel) shortSuites() []suite {
	best := "/" + k.mechanisms[0]
	e2e := []string{"TestStacksAreWhole", "TestEveryWayIntoAndOutOfRSS", "TestRetainersNeedNoEarlierAttach"}
	if k.arch == "amd64" {
		e2e = append(e2e, "TestChildrenHaveHeapsOfTheirOwn"+best, "TestPagesThatProcessesShareCountOnce", "TestKillLeavesNoBreakpoint"+best)
	}
	switch k.name() {
	case "6.1-amd64":
		e2e = append(e2e, "TestGuestDirectReads", "TestGuestCPUThatWasOffline")
	case "6.12-amd64":
		return []suite{{"test/e2e", append(e2e, "TestGuestNUMABalancing")}, lockdownSuite}
	}
	return []suite{{"test/e2e", e2e}}
}

// suites returns the tests whose outcome depends most on the kernel. On arm64, what depends on the
// instruction set runs too.
func (k kernel) suites() []suite {
	best := "/" + k.mechanisms[0]
	e2e := []string{
		"TestEveryMechanismCountsAlike", "TestChildrenHaveHeapsOfTheirOwn" + best, "TestExecStartsANewHeap",
		"TestMainThreadThatHasExited" + best, "TestOverlayContainer", "TestKillLeavesNoBreakpoint" + best,
		"TestHostWatchesAHotProcessInWindows", "TestHostTakesBreakpointsFromAnExcludedChild",
		"TestRetainersNeedNoEarlierAttach", "TestAnotherToolMayProbe", "TestDisplacedHook", "TestPoolThatYields", "TestPools/exact",
		"TestEveryWayIntoAndOutOfRSS", "TestPagesThatProcessesShareCountOnce", "TestProgramWithNoAllocatorHasItsPages",
		"TestFaultsThatAddNoPage", "TestCopyOnWriteCopies", "TestGuestSoftDirty", "TestGuestDirectReads", "TestGuestNUMABalancing",
		"TestGuestCPUThatWasOffline", "TestProcessSurvivesCopying.*/mmap",
	}
	suites := []suite{{"loader", []string{"TestProgramsAreCheapToVerify", "TestFullLiveSet", "TestUsageAtExit", "TestOnlyPagesThatAChild"}}}
	if k.series != "6.1" {
		e2e = append(e2e, "TestGuestLargeFolios")
	}
	if k.arch == "amd64" {
		suites[0].patterns = append(suites[0].patterns, "TestSeccompFault")
		e2e = append(e2e, "TestGuestProcessSurvivesMoving")
		suites = append(suites, suite{"internal/process/ptrace", []string{"TestSuspendedTracer"}})
	} else {
		e2e = append(e2e, "TestStacksAreWhole", "TestMusl", "TestEveryAllocator/jemalloc", "TestStaticProgramFallsBackToUprobes",
			"TestAnyProgramsUSDTs", "TestGeneratedCodeIsNamedByItsPerfMap", "TestUprobesAfterKilledInjection",
			"TestInlineHookSeesDeepBindings")
		suites = append(suites,
			suite{"internal/analysis/retainers", []string{"TestHolders"}},
			suite{"internal/process/ptrace", []string{"TestEveryThreadStopsAndNoneNotices", "TestStopsKeepDeadlines"}},
			suite{"internal/hook/inline", []string{"TestBlockedCallsResume", "TestSignalHandlerReturnsIntoDivertedEntry", "TestSeccompNeverKills",
				"TestFastPaths/jemalloc", "TestUnsampledNewStillThrows", "TestPreloadedProgramSamples", "TestChildThatEntersASandbox", "TestProgramSurvivesItsOwnRestrictions", "TestJumpFromAfar",
				"TestCallsCount", "TestFibersThat/pool/2"}})
	}
	return append(suites, suite{"test/e2e", e2e}, lockdownSuite)
}
