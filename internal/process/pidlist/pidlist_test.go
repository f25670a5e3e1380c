package pidlist

import (
	"errors"
	"slices"
	"testing"
)

func TestListsAsPeopleAndPidofWriteThem(t *testing.T) {
	var got List
	for _, text := range []string{"1", "2, 3", "4 5\n6\n", "Web Content"} {
		if err := got.Set(text); err != nil {
			t.Fatal(err)
		}
	}
	if !slices.Equal(got, List{"1", "2", "3", "4", "5", "6", "Web Content"}) {
		t.Errorf("got %q", got)
	}
}

func TestZeroIsNotAPID(t *testing.T) {
	if _, err := (List{"0"}).PIDs(); !errors.Is(err, ErrNotPID) {
		t.Errorf("got %v", err)
	}
}
