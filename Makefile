PYTHON ?= python3
CUDA ?= cuda13
BIN := .venv/bin
INSTALL_INPUTS := pyproject.toml setup.py $(wildcard build_support/*.py)

.PHONY: demo test test-cuda test-stand-in lint

demo: .venv/.installed
	$(BIN)/chainer-det train quickstart

test: lint .venv-importers/.installed
	$(BIN)/pytest -n 2

# What can be checked of the GPU code without a GPU. Downloads about 2 GB.
test-cuda: test-stand-in
	$(PYTHON) -m venv .venv-$(CUDA)
	.venv-$(CUDA)/bin/python -m pip install --quiet -e ".[$(CUDA),mpi]" pytest hypothesis
	.venv-$(CUDA)/bin/python -c "import chainer, cupy"
	.venv-$(CUDA)/bin/pytest tests/cuda

# GPU code on a stand-in for CuPy that computes on the CPU.
test-stand-in: .venv/.installed-dev
	PYTHONPATH=$(CURDIR)/tests/stand_in/cupy_on_cpu CUPY_ON_CPU_DEVICES=2 \
		$(BIN)/pytest -n 2 -m on_gpu --no-skips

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

# The tests import written datasets into these. Datumaro would downgrade OpenCV and Pillow in .venv.
.venv-importers/.installed:
	$(PYTHON) -m venv .venv-importers
	.venv-importers/bin/python -m pip install --quiet "datumaro>=1.13.12" "supervision>=0.34.1"
	touch $@
