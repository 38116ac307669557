PYTHON ?= python3
CUDA ?= cuda13
CUDA_VENV ?= .venv-$(CUDA)
BIN := .venv/bin
DRY_RUN := PYTHONPATH=$(CURDIR):$(CURDIR)/tests/dry_run $(CUDA_VENV)/bin/python
INSTALL_INPUTS := pyproject.toml setup.py $(wildcard build_support/*.py)

.PHONY: demo test test-cuda test-stand-in test-dry-run gpu-counts lint

demo: .venv/.installed
	$(BIN)/chainer-det train quickstart

# The tests start many processes. Where Python may not write bytecode, each would compile anew.
test: lint .venv-importers/.installed
	$(BIN)/python -m compileall -q chainer_det
	$(BIN)/pytest -n 2

# What can be checked of the GPU code without a GPU. Downloads about 2 GB.
test-cuda: test-stand-in $(CUDA_VENV)/.installed $(if $(filter cuda13,$(CUDA)),test-dry-run)
	$(CUDA_VENV)/bin/python -c "import chainer, cupy"
	$(CUDA_VENV)/bin/pytest -n 2 tests/cuda

# GPU code on the real CuPy 14 and NVRTC, over a GPU that does nothing.
test-dry-run: $(CUDA_VENV)/.installed
	$(DRY_RUN) -m pytest -n 2 -p idle_gpu --no-skips tests/dry_run

# Rewrites the table of launches and waits in docs/gpu.md.
gpu-counts: $(CUDA_VENV)/.installed
	$(DRY_RUN) tests/dry_run/counts.py

# GPU code on a stand-in for CuPy that computes on the CPU.
test-stand-in: .venv/.installed-dev
	PYTHONPATH=$(CURDIR)/tests/stand_in/cupy_on_cpu CUPY_ON_CPU_DEVICES=2 \
		$(BIN)/pytest -n 2 -m on_gpu --no-skips --ignore tests/dry_run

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

$(CUDA_VENV)/.installed: $(INSTALL_INPUTS)
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet -e ".[$(CUDA),mpi]" hypothesis pytest pytest-xdist
	touch $@
