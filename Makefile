PYTHON ?= python3
CUDA ?= cuda13
BIN := .venv/bin
INSTALL_INPUTS := pyproject.toml setup.py $(wildcard build_support/*.py)

.PHONY: demo test test-cuda lint

demo: .venv/.installed
	$(BIN)/chainer-det train quickstart

test: lint
	$(BIN)/pytest -n 2

# What can be checked of the GPU code without a GPU. Downloads about 2 GB.
test-cuda:
	$(PYTHON) -m venv .venv-$(CUDA)
	.venv-$(CUDA)/bin/python -m pip install --quiet -e ".[$(CUDA),mpi]" pytest hypothesis
	.venv-$(CUDA)/bin/python -c "import chainer, cupy"
	.venv-$(CUDA)/bin/pytest tests/cuda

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
