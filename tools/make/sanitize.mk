# Both targets need clang++ with its sanitizer runtimes (Debian: clang and libclang-rt-dev).
FUZZ_SECONDS ?= 600
FUZZERS := archive expression plan

.PHONY: sanitize fuzz sanitize-configure

sanitize-configure: .venv/ready
	$(BIN)/cmake --preset sanitize

# The GoogleTest suites that need no LibTorch, under AddressSanitizer and UBSan.
sanitize: sanitize-configure
	$(BIN)/cmake --build --preset sanitize
	build/sanitize/bin/shape_infer_tests --gtest_brief=1
	build/sanitize/bin/protocol_tests --gtest_brief=1

# Runs each fuzzer for FUZZ_SECONDS, at once under `make -j`. A finding is saved in build/fuzz/.
fuzz: $(FUZZERS:%=fuzz-%)

.PHONY: fuzz-build
fuzz-build: sanitize-configure
	$(BIN)/cmake --build --preset fuzz
	$(BIN)/python tests/fuzz/seed.py build/fuzz

fuzz-%: fuzz-build
	build/sanitize/bin/$*_fuzzer build/fuzz/$* -max_total_time=$(FUZZ_SECONDS) -timeout=60 \
	  -artifact_prefix=build/fuzz/$*- -verbosity=0 -print_final_stats=1
