//go:build guest

package e2e

import "testing"

func TestGuestProcessSurvivesMovingItsTextToHugePages(t *testing.T) {
	writeKernelSetting(t, "/proc/sys/vm/nr_hugepages", "4")
	t.Cleanup(func() { writeKernelSetting(t, "/proc/sys/vm/nr_hugepages", "0") })
	binary := build(t, "movetext.c", "-static", "-Wl,-z,separate-code,-z,max-page-size=0x200000")
	checkTextMoves(t, binary, "huge_anonymous", "huge_file")
}
