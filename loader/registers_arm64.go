package loader

// registerWords gives, by DWARF number, each register's place in the kernel's pt_regs.
var registerWords = [...]int{
	0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
	16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
}

const pcWord, spWord = 32, 31
