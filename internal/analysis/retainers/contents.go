package retainers

// content is what a block mostly holds. It helps to recognise a group without showing any of its data.
type content uint8

const (
	notSeen content = iota
	otherData
	mostlyZeros
	mostlyText
	mostlyPointers
	contentKinds
)

var contentWords = [contentKinds]string{mostlyZeros: "mostly zeros", mostlyText: "mostly text", mostlyPointers: "mostly pointers"}

const (
	// wordsPerLook are spread over a block.
	wordsPerLook = 16
	// In a heap of more blocks than this, only a part of the small ones is looked at.
	maxLooks   = 1 << 19
	smallBlock = 4 << 10
)

func worthALook(i int, block span, blocks int) bool {
	// A multiplicative hash, since a program may allocate its kinds of blocks in turn.
	return block.Len() >= smallBlock || uint64(uint32(i)*2654435761)*uint64(blocks)>>32 < maxLooks
}

func (h *heap) contentOf(block span) content {
	var counts [contentKinds]int
	words := block.Len() / 8
	looks := min(words, wordsPerLook)
	for i := range looks {
		// The added i keeps the looks off one field of an array's elements.
		at := i * words / looks
		if words >= looks*looks {
			at += i
		}
		counts[h.contentOfWord(h.image.Word(block.Start+8*at))]++
	}
	used := int(looks) - counts[mostlyZeros]
	switch {
	case 8*used < int(looks):
		return mostlyZeros
	case 3*counts[mostlyText] >= 2*used:
		return mostlyText
	case 4*counts[mostlyPointers] >= 3*used:
		return mostlyPointers
	}
	return otherData
}

func (h *heap) contentOfWord(word uint64) content {
	if word == 0 {
		return mostlyZeros
	}
	if _, ok := h.index.find(word); ok {
		return mostlyPointers
	}
	var printable, other int
	for ; word != 0; word >>= 8 {
		if c := byte(word); c >= ' ' && c <= '~' || c == '\n' || c == '\r' || c == '\t' {
			printable++
		} else {
			other++
		}
	}
	// A string may end in the word, or follow a header such as its length.
	if printable >= 3 && other == 0 || printable >= 7 {
		return mostlyText
	}
	return otherData
}

// describeContents words what most of a group's bytes are, or returns "".
func describeContents(bytes [contentKinds]float64) string {
	var seen float64
	for _, part := range bytes[notSeen+1:] {
		seen += part
	}
	for kind, part := range bytes {
		if contentWords[kind] != "" && 3*part > 2*seen {
			return contentWords[kind]
		}
	}
	return ""
}
