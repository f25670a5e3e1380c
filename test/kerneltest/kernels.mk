.PHONY: test-kernels bench-kernels

# The slowest guest starts first.
test-kernels: deps ## Run the integration tests in QEMU: Linux 6.1 and 6.12 on x86-64, 6.1 on arm64 (SHORT=1)
	go run ./test/kerneltest $(if $(SHORT),-short) 6.1-arm64 6.1-amd64 6.12-amd64
	$(if $(SHORT),,go run ./test/kerneltest -cpus 48 -run loader=TestUsageAtExit 6.12-amd64)

bench-kernels: deps ## Count the instructions that allocprof adds to an unprofiled process, on Linux 6.1 and 6.12 (BINARY=)
	go run ./test/kerneltest -icount -cpus 1 $(if $(BINARY),-allocprof $(BINARY)) -run test/e2e=TestGuestInstructions 6.1-amd64 6.12-amd64
