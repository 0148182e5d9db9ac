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

.venv/ready: requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

# Builds the extension and the command in build/dev, and installs them, editable, in .venv.
install: .venv/ready
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . \
	  --config-settings build-dir=build/dev \
	  --config-settings cmake.define.PRESHAPE_SOURCES_DIR="$(CURDIR)/build/sources" \
	  --config-settings cmake.define.PRESHAPE_BUILD_TESTS=ON \
	  --config-settings cmake.define.PRESHAPE_BUILD_BENCHMARKS=ON

build: install
	$(BIN)/cmake --build build/dev

test: build
	$(BIN)/ctest --test-dir build/dev --parallel $(JOBS) --output-on-failure --progress
	$(BIN)/pytest

lint: install
	tools/lint

format: .venv/ready
	tools/lint --fix

include $(wildcard tools/make/*.mk)
