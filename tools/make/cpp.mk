.PHONY: test-gpu test-cpp-pretrained bench-cpp

# The NCCL tests, on one GPU or several; without one they are reported as skipped. Once .venv and
# build/sources exist, nothing here uses the network.
test-gpu: build
	$(BIN)/ctest --test-dir build/dev --label-regex gpu --output-on-failure
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu

test-cpp-pretrained: build
	PRETRAINED_GPT2=1 $(BIN)/pytest tests/pp/test_example.py -k pretrained

bench-cpp: build
	$(BIN)/python -m tools.bench.cpp_pipeline
	$(BIN)/cmake --build build/dev --target depth_bench
	$(BIN)/python -m tools.bench.cpp_pipeline --depth
