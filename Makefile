PYTHON ?= python3
BIN := .venv/bin
INSTALL_INPUTS := pyproject.toml setup.py $(wildcard build_support/*.py)

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/chainer-det train quickstart

test: lint
	$(BIN)/pytest -n 2

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(INSTALL_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.installed-dev: $(INSTALL_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev,mpi]"
	touch $@ .venv/.installed
