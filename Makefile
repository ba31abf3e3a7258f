PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -c constraints.txt
# A file in this folder says that a part has been installed.
DONE := .venv/installed
PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml examples/plugins/*/pyproject.toml))
HOST_SOURCES := setup.py constraints.txt pyproject.toml $(wildcard host/ops/csrc/*)
# Idle compute threads sleep, or two test processes' would spin on each other's cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile

.PHONY: install serve test test-slow test-exhaustive soak lint surface install-check \
	client-check gpu-check peers sanitize check-arm check-avx512

install: $(DONE)/all

# It installs only what the arguments and the machine need.
serve: $(DONE)/host
	@for part in $$($(BIN)/python scripts/needs.py $(ARGS)); do \
		$(MAKE) --silent $(DONE)/$$part || exit; done
	$(BIN)/host serve $(ARGS)

test: install
	$(PYTEST) -m "not slow and not exhaustive" $(ARGS)

test-slow: install
	$(PYTEST) -m "slow and not exhaustive" $(ARGS)

test-exhaustive: install
	$(PYTEST) -m exhaustive $(ARGS)

soak: install
	OMP_WAIT_POLICY=passive PYTHONPATH=tests:benchmarks $(BIN)/python -m support.soak $(ARGS)

# It needs a package index, and compiles the kernels twice.
install-check: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -v tests/system/install_check.py $(ARGS)

# It needs root, npm and a package index.
client-check: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -v -rP tests/clients/client_check.py $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy scripts
	$(BIN)/mypy benchmarks/peers --disable-error-code import-not-found
	$(BIN)/lint-imports --no-logo

# It runs from the checkout, on the packages that PYTHON has: by default those of .venv, if any.
CHECK_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))
gpu-check:
	PYTHONPATH=.:benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(CHECK_PYTHON) -u -m gpu_check $(ARGS)

# It needs a package index, CMake, a C++ compiler, `unshare` and `ip`.
peers: install
	PYTHONPATH=benchmarks $(BIN)/python -m peers $(ARGS)

sanitize check-arm check-avx512: install
	OMP_WAIT_POLICY=passive $(BIN)/python tests/kernels/$(@:check-%=%).py $(ARGS)

surface: install
	PYTHONPATH=tests $(BIN)/python -m surface

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Compiling all of torch and transformers takes a minute, so Python compiles what it imports.
unexport PYTHONDONTWRITEBYTECODE
$(DONE)/host: $(HOST_SOURCES) | $(BIN)/python
	$(PIP) --no-compile -e .
	@mkdir -p $(@D) && touch $@

$(DONE)/triton: | $(DONE)/host
	$(PIP) "triton>=3.6"
	@touch $@

$(DONE)/%: %/pyproject.toml | $(DONE)/host
	$(PIP) -e $*
	@mkdir -p $(@D) && touch $@

$(DONE)/all: $(HOST_SOURCES) requirements.txt $(PLUGINS:=pyproject.toml) | $(BIN)/python
	$(PIP) -r requirements.txt
	@mkdir -p $(DONE)/plugins $(DONE)/examples/plugins
	@touch $@ $(DONE)/host $(DONE)/triton $(PLUGINS:%/=$(DONE)/%)
