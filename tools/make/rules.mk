.PHONY: architectures differential operators

# Every architecture; `make test` takes a sample.
architectures: build
	ALL_ARCHITECTURES=1 $(BIN)/pytest tests/shape_infer/rules/test_architectures.py tests/shape_infer/torchscript

# The comparison with PyTorch's OpInfo samples, with its counts.
differential: build
	$(BIN)/python -m tests.shape_infer.rules.differential

operators: build
	$(BIN)/python -m tools.rules.operators_page > docs/operators.md
