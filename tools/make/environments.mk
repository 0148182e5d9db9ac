# Tests of one wheel in other environments, which are kept in build/environments.
ENVIRONMENTS := build/environments
# conda-forge's CPU builds are a tenth of the size of pip's, so they are used if possible.
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
VERSIONS ?= 2.10 2.14
PIPELINE_TESTS := $(wildcard tests/plugin/test_*.py)
WHEEL := build/wheel/preshape-*.whl

.PHONY: wheel matrix trainers installs

wheel: .venv/ready
	rm -rf build/wheel
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir build/wheel . \
	  --config-settings build-dir=build/wheel-objects \
	  --config-settings cmake.define.PRESHAPE_SOURCES_DIR="$(CURDIR)/build/sources"

$(ENVIRONMENTS)/torch-%/ready:
ifeq ($(CONDA),)
	$(PYTHON) -m venv $(@D) && $(@D)/bin/pip install --quiet "torch==$*.*"
else
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge "pytorch-cpu=$*" pip
endif
	$(@D)/bin/python -m pip install --quiet pytest pytest-timeout numpy transformers
	touch $@

$(ENVIRONMENTS)/trainer-%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch $* pytest pytest-timeout
	touch $@

# $(call test_in,ENVIRONMENT,TESTS)
test_in = $(1)/bin/python -m pip install --quiet --force-reinstall --no-deps $(WHEEL) && \
  $(1)/bin/python -m pytest -q $(2)

matrix: wheel install $(VERSIONS:%=$(ENVIRONMENTS)/torch-%/ready)
	$(foreach version,$(VERSIONS),$(call test_in,$(ENVIRONMENTS)/torch-$(version),$(PIPELINE_TESTS)) &&) \
	  $(BIN)/pytest -q $(PIPELINE_TESTS)

trainers: wheel $(ENVIRONMENTS)/trainer-torchtitan/ready $(ENVIRONMENTS)/trainer-nemo-automodel/ready
	$(call test_in,$(ENVIRONMENTS)/trainer-torchtitan,tests/trainers)
	$(call test_in,$(ENVIRONMENTS)/trainer-nemo-automodel,tests/trainers)

installs: .venv/ready
	tests/installs
