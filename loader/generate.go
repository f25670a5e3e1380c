package loader

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target amd64,arm64 -type action -type trap -type operand_kind -type limits -type filter -type drop -type event_kind -type event -type capture_event -type free_event -type page_event -type page_change -type memory -type pool_call -type pool_event -type pool_change -type process_event -type sample_event -type stack_copy bpf ../bpf/allocprof.bpf.c -- -Wall -Werror -mcpu=v2
