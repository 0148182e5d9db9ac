# Every target does its own set-up, in .venv/ and build/, and none needs root.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
ifneq ($(shell command -v ccache),)
export CMAKE_C_COMPILER_LAUNCHER := ccache
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
endif

.PHONY: install build demo test lint format

export UV_COMPILE_BYTECODE ?= true
INSTALL_IN := $(BIN)/uv pip install --quiet --python

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(shell grep ^uv= requirements-dev.txt)

.venv/ready: requirements-dev.txt | .venv/bin/uv
	$(INSTALL_IN) .venv -r requirements-dev.txt
	touch $@

# pip's options for building in build/dev.
IN_DEV := --quiet --no-index --no-build-isolation --no-deps --config-settings build-dir=build/dev \
  --config-settings cmake.define.PRESHAPE_SOURCES_DIR="$(CURDIR)/build/sources" \
  $(foreach part,PP TESTS BENCHMARKS,--config-settings cmake.define.PRESHAPE_BUILD_$(part)=ON)

# Builds the extension and the command, and installs them, editable, in .venv.
install: .venv/ready
	$(BIN)/pip install $(IN_DEV) --editable .

build: install
	$(BIN)/cmake --build build/dev

test: build
	$(BIN)/ctest --test-dir build/dev --parallel $(JOBS) --output-on-failure --progress
	$(BIN)/pytest

TORCHRUN := $(BIN)/torchrun --nproc-per-node 2 --local-addr 127.0.0.1 \
  --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0

demo: export OMP_NUM_THREADS := 1
demo: export GLOO_SOCKET_IFNAME ?= lo
demo: install
	mkdir -p build/demo
	$(BIN)/python examples/train.py --export build/demo/llama.pt2
	$(BIN)/preshape plan build/demo/llama.pt2 --split lm.model.layers.2 -o build/demo/plan.json
	$(BIN)/preshape show build/demo/plan.json --input 4x128
	$(TORCHRUN) examples/train.py --preshape --preshape-plan build/demo/plan.json
	PRESHAPE=1 $(TORCHRUN) examples/hand_split.py
	$(BIN)/preshape time --runs 3 --svg build/demo/timeline.svg -- $(TORCHRUN) examples/hand_split.py

lint: install
	tools/lint

format: .venv/ready
	tools/lint --fix

include $(wildcard tools/make/*.mk)
