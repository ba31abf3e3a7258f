PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install serve test lint

install: $(INSTALLED)

serve: install
	$(BIN)/host serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): setup.py requirements.txt constraints.txt pyproject.toml \
		$(wildcard plugins/*/pyproject.toml host/ops/csrc/*) | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -r requirements.txt
	touch $@
