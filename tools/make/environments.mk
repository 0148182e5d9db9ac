# Tests of one wheel in other environments, which are kept in build/environments.
ENVIRONMENTS := build/environments
# With one of these, the older versions of PyTorch are tested on Python 3.12.
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
VERSIONS ?= 2.10 2.14
PIPELINE_TESTS ?= $(wildcard tests/plugin/test_*.py)
WHEEL := build/wheel/preshape-*.whl

.PHONY: wheel matrix trainers installs

# auditwheel gives it the oldest manylinux tag that this machine's C and C++ libraries allow.
wheel: .venv/ready
	rm -rf build/wheel
	$(BIN)/pip wheel $(IN_DEV) --wheel-dir build/wheel/untagged .
	$(BIN)/auditwheel repair --exclude libtorch_cpu.so --wheel-dir build/wheel build/wheel/untagged/*

$(ENVIRONMENTS)/torch-%/ready: | .venv/bin/uv
ifeq ($(CONDA),)
	$(PYTHON) -m venv $(@D)
else
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.12 pip
endif
	$(INSTALL_IN) $(@D) "torch==$*.*" \
	  $(shell grep -E '^(numpy|pytest|transformers)' requirements-dev.txt)
	touch $@

$(ENVIRONMENTS)/trainer-%/ready: | .venv/bin/uv
	$(PYTHON) -m venv $(@D)
	$(INSTALL_IN) $(@D) torch $* pytest pytest-timeout
	touch $@

# $(call test_in,ENVIRONMENT,TESTS)
test_in = $(1)/bin/python -m pip install --quiet --force-reinstall --no-deps $(WHEEL) && \
  $(1)/bin/python -m pytest -q -m "not stand_in" $(2)

matrix: wheel $(VERSIONS:%=$(ENVIRONMENTS)/torch-%/ready)
	$(foreach version,$(VERSIONS),$(call test_in,$(ENVIRONMENTS)/torch-$(version),$(PIPELINE_TESTS)) &&) true

trainers: wheel $(ENVIRONMENTS)/trainer-torchtitan/ready $(ENVIRONMENTS)/trainer-nemo-automodel/ready
	$(call test_in,$(ENVIRONMENTS)/trainer-torchtitan,tests/trainers)
	$(call test_in,$(ENVIRONMENTS)/trainer-nemo-automodel,tests/trainers)

installs: wheel $(ENVIRONMENTS)/torch-2.11/ready
	$(ENVIRONMENTS)/torch-2.11/bin/python -m pip uninstall --quiet --yes preshape
	tests/installs $(CURDIR)/$(ENVIRONMENTS)/torch-2.11
