# Tests on the real megatron-core, with each release in an environment of its own.
MEGATRON_NEWEST := build/environments/megatron-0.21.0
MEGATRON_OLDEST := build/environments/megatron-0.16.1
MEGATRON_NEEDS = $(shell grep -E '^(numpy|pytest)' requirements-dev.txt)

.PHONY: megatron megatron-quick

# It needs Python 3.12, which must be $(PYTHON) if there is no conda.
$(MEGATRON_NEWEST)/ready: | .venv/bin/uv
ifeq ($(CONDA),)
	$(PYTHON) -m venv $(@D)
else
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.12 pip
endif
	$(INSTALL_IN) $(@D) megatron-core==0.21.0 "torch==2.11.*" $(MEGATRON_NEEDS)
	touch $@

# It has the Python and the PyTorch of .venv, for which the stand-in for NCCL is built.
$(MEGATRON_OLDEST)/ready: | .venv/bin/uv
	$(PYTHON) -m venv $(@D)
	$(INSTALL_IN) $(@D) megatron-core==0.16.1 $(shell grep ^torch= requirements-dev.txt) $(MEGATRON_NEEDS)
	touch $@

# $(call test_megatron,ENVIRONMENT,MARKERS)
test_megatron = $(INSTALL_IN) $(1) --reinstall --no-deps $(WHEEL) && \
  $(1)/bin/python -m pytest -q -m "$(2)" tests/megatron_core

megatron: build wheel $(MEGATRON_NEWEST)/ready $(MEGATRON_OLDEST)/ready
	$(call test_megatron,$(MEGATRON_NEWEST),not stand_in and not gpu)
	$(call test_megatron,$(MEGATRON_OLDEST),not gpu)

megatron-quick: wheel $(MEGATRON_NEWEST)/ready
	$(call test_megatron,$(MEGATRON_NEWEST),quick)
