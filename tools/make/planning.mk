.PHONY: bench-plan

# Planning against torch.export.load, and evaluation against SymPy, on a Llama of 70B size.
bench-plan: install
	$(BIN)/cmake --build build/dev --target evaluate_bench measure_process
	$(BIN)/python tools/bench/planning/compare.py
	$(BIN)/python -m tools.bench.planning.stages
