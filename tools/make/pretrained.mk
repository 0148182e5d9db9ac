.PHONY: test-pretrained bench-pretrained

# Published models, by name. It downloads 1.5 GB from the Hugging Face Hub.
test-pretrained: install
	PUBLISHED_MODELS=1 $(BIN)/pytest tests/plugin/test_published.py
	LARGE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct $(BIN)/pytest -m "not gpu" tests/plugin/test_large_example.py

bench-pretrained: install
	PYTHONPATH=. OMP_NUM_THREADS=1 $(BIN)/python tools/bench/pretrained.py
