PYTHON ?= python$(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin
FAISS ?= faiss-cpu

.PHONY: demo test examples package lint benchmarks gpu-check

demo: $(VENV)/installed
	$(BIN)/gpuenc demo

# Idle OpenMP threads would spin on the other process's cores.
test: $(VENV)/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=2 --dist=worksteal

examples: $(VENV)/installed-dev
	$(BIN)/pytest doctests

package: $(VENV)/installed
	.ci/package $(BIN)/python

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks --device cpu

# This installs nothing, so it needs no network: it uses .venv, or else a PYTHON that you give, or python3.
gpu-check: RUN := $(or $(wildcard $(BIN)/python),$(if $(filter file,$(origin PYTHON)),python3,$(PYTHON)))
gpu-check:
	$(RUN) -m gpuenc info --device cuda
	OMP_NUM_THREADS=1 $(RUN) -m pytest -m "gpu and not downloads" --numprocesses=auto --maxprocesses=16
	$(RUN) -m benchmarks --device cuda --write docs/speed.md

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev,$(FAISS)]'
	touch $@
