# `make bench` and `make test` do their own set-up, in a virtual environment of their own.
PYTHON ?= python3
VENV ?= .venv
# Tested together. A GPU build of torch brings its own Triton; this one is for a CPU build.
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1; sys_platform == "linux"
BIN := $(VENV)/bin

.PHONY: bench test lint

bench: $(VENV)/.runtime
	$(BIN)/tilestep bench $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.runtime: pyproject.toml Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q '$(TORCH)'
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python -m pip install -q '$(TRITON)'
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
