package loader

// registerWords gives, by DWARF number, each register's place in the kernel's pt_regs.
var registerWords = [...]int{10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0}

const pcWord, spWord = 16, 19
