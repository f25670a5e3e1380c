// Package e2e tests the allocprof binary from outside, against real programs on the real kernel.
//
// Probes go only on processes that a test started, and -all runs only in a private host: a PID
// namespace whose root holds copies of the libraries.
package e2e
