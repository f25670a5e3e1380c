package hotspot

// stream decodes HotSpot's CompressedStream, in which scopes and line tables are written.
type stream struct {
	data record
	// excluded is 1 from version 20, whose numbers hold no zero byte.
	excluded uint32
	short    bool // it was read past its end
}

func (l *layout) stream(data record) stream {
	if l.version >= 20 {
		return stream{data: data, excluded: 1}
	}
	return stream{data: data}
}

func (s *stream) byte() uint32 {
	if len(s.data) == 0 {
		s.short = true
		return 0
	}
	b := s.data[0]
	s.data = s.data[1:]
	return uint32(b)
}

// unsigned reads Pack200's UNSIGNED5: up to five bytes, in base 64, of which one below 192 is the last.
func (s *stream) unsigned() (sum uint32) {
	for shift := 0; shift <= 24; shift += 6 {
		b := s.byte()
		sum += (b - s.excluded) << shift
		if b < 192 {
			break
		}
	}
	return sum
}

func (s *stream) signed() int {
	zigzag := s.unsigned()
	return int(int32(zigzag>>1 ^ -(zigzag & 1)))
}

// lineAt finds a bytecode's line in a method's table, which is not sorted. It is 0 if there is none.
func (s stream) lineAt(bci int) (best int) {
	var start, line, bestStart int
	for {
		switch pair := s.byte(); pair {
		case 0:
			return best
		case 0xff:
			start += s.signed()
			line += s.signed()
		default:
			start += int(pair >> 3)
			line += int(pair & 7)
		}
		switch {
		case s.short || line < 0 || line > 0xffff:
			return 0
		case start == bci:
			return line
		case start < bci && start >= bestStart:
			bestStart, best = start, line
		}
	}
}
