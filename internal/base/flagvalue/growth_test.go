package flagvalue

import "testing"

func TestGrowth(t *testing.T) {
	for text, want := range map[string]string{
		"20%": "20%", " +7 % ": "7%", "0.5%": "0.5%", "250%": "250%", "0": "0 B", "0%": "0 B",
		"50MiB": "50 MiB", "50 mb": "50 MiB", "50Mi": "50 MiB", "1.5G": "1.5 GiB", "100B": "100 B",
		"20": "", "0.2": "", "": "", "%": "", "-5%": "", "-1M": "", "NaN%": "", "inf%": "", "much": "", "1e30G": "",
	} {
		got, err := ParseGrowth(text)
		if (err != nil) != (want == "") || err == nil && got.String() != want {
			t.Errorf("%q gives %v, %v; want %q", text, got, err, want)
		}
	}
}
