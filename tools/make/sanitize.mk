FUZZ_SECONDS ?= 600
FUZZERS := archive expression plan

.PHONY: sanitize sanitize-build sanitize-threads fuzz fuzz-build

# The GoogleTest suites that need no LibTorch, under AddressSanitizer and UBSan.
sanitize: sanitize-build sanitize-threads
	$(BIN)/ctest --preset sanitize --parallel $(JOBS)

# The tests of the control links under ThreadSanitizer. GCC 12's cannot start with the address
# randomisation of some kernels, which setarch turns off.
sanitize-threads: install
	$(BIN)/cmake --build build/dev --target control_thread_tests
	setarch -R build/dev/bin/control_thread_tests

sanitize-build: .venv/ready
	$(BIN)/cmake --preset sanitize --log-level WARNING
	$(BIN)/cmake --build --preset sanitize

# Runs each fuzzer for FUZZ_SECONDS, at once under `make -j`. A finding is saved in build/fuzz/.
# It needs clang++ with its sanitizer runtimes (Debian: clang and libclang-rt-dev).
fuzz: $(FUZZERS:%=fuzz-%)

fuzz-build: .venv/ready
	$(BIN)/cmake --preset fuzzers
	$(BIN)/cmake --build --preset fuzzers
	$(BIN)/python tests/fuzz/seed.py build/fuzz

fuzz-%: fuzz-build
	build/fuzzers/bin/$*_fuzzer build/fuzz/$* -max_total_time=$(FUZZ_SECONDS) -timeout=60 \
	  -artifact_prefix=build/fuzz/$*- -verbosity=0 -print_final_stats=1
