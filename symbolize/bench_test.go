package symbolize

import "testing"

func BenchmarkResolveInLibc(b *testing.B) {
	libc, _ := libcWithDebugFile(b)
	text := openELF(b, libc).ELF.Section(".text")
	b.Run("first", func(b *testing.B) {
		for b.Loop() {
			s := newSymbolizer(b)
			s.Resolve(add(b, s, libc, ""), text.Offset+text.Size/3)
			s.Close()
		}
	})
	s := newSymbolizer(b)
	key := add(b, s, libc, "")
	b.Run("uncached", func(b *testing.B) {
		const stride = 100003 // a prime, so that no offset comes twice
		for i := uint64(0); b.Loop(); i += stride {
			s.Resolve(key, text.Offset+i%text.Size)
		}
	})
	b.Run("cached", func(b *testing.B) {
		for b.Loop() {
			s.Resolve(key, text.Offset)
		}
	})
}
