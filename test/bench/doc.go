// Package bench measures a built allocprof from outside: what it costs a process, a host and itself,
// whether it lasts, and how it does on real programs. Its tests run only when given -allocprof, as
// the targets of bench.mk do, and print Markdown.
package bench
