PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install serve test soak lint surface install-check gpu-check sanitize check-arm check-avx512

install: $(INSTALLED)

serve: install
	$(BIN)/host serve $(ARGS)

# Idle compute threads sleep, or two test processes' would spin on each other's cores.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

soak: install
	OMP_WAIT_POLICY=passive PYTHONPATH=tests:benchmarks $(BIN)/python -m support.soak $(ARGS)

# It needs a package index, and compiles the kernels twice.
install-check: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -v tests/system/install_check.py $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# It runs from the checkout, on the packages that PYTHON has: by default those of .venv, if any.
CHECK_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))
gpu-check:
	PYTHONPATH=.:benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(CHECK_PYTHON) -u -m gpu_check $(ARGS)

sanitize check-arm check-avx512: install
	OMP_WAIT_POLICY=passive $(BIN)/python tests/kernels/$(@:check-%=%).py $(ARGS)

surface: install
	PYTHONPATH=tests $(BIN)/python -m surface

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): setup.py requirements.txt constraints.txt pyproject.toml \
		$(wildcard plugins/*/pyproject.toml examples/plugins/*/pyproject.toml host/ops/csrc/*) | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -r requirements.txt
	touch $@
