# `make bench` and `make test` do their own set-up, in a virtual environment of their own.
PYTHON ?= python3
VENV ?= .venv
# Tested together. A GPU build of torch brings its own Triton; this one is for a CPU build.
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1; sys_platform == "linux"
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# Each supported vLLM has an environment of its own.
VLLM_RELEASES ?= 0.35 0.36
VLLM_VENVS := $(VLLM_RELEASES:%=.venv-vllm-%)
NEWEST_VLLM := $(lastword $(VLLM_VENVS))
ASCEND_VENV ?= .venv-ascend
ASCEND := $(ASCEND_VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal tests/ascend
GPTQMODEL_VENV ?= .venv-gptqmodel
VLLM_ASCEND_VENV ?= .venv-ascend-vllm
SGLANG_VENV ?= .venv-sglang

.PHONY: bench test test-slow test-gptqmodel lint ascend ascend-execute test-versions test-plugin test-vllm
.PHONY: test-vllm-ascend test-sglang ranks environments

bench: $(VENV)/.runtime
	$(BIN)/tilestep bench $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

test-gptqmodel: $(GPTQMODEL_VENV)/.ready
	$(GPTQMODEL_VENV)/bin/python -m pytest -q tests/formats/test_mixed_schemes.py -k gptqmodel $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ascend: $(ASCEND_VENV)/.ready
	$(ASCEND) -m 'not executed' $(ARGS)

ascend-execute: $(ASCEND_VENV)/.ready
	$(ASCEND) -m executed $(ARGS)

test-versions: $(VENV)/.dev
	VENV=$(VENV) .ci/test-versions $(ARGS)

test-plugin: $(VLLM_VENVS:%=%/.ready)
	$(MAKE) --no-print-directory -j $(VLLM_RELEASES:%=test-adapters-%)
	$(NEWEST_VLLM)/bin/python -m pytest -q -n auto --maxprocesses 8 tests/test_compile.py $(ARGS)

# Each release's tests take one core, so they run side by side.
test-adapters-%: .venv-vllm-%/.ready
	.venv-vllm-$*/bin/python -m pytest -q -p no:cacheprovider tests/integrations/vllm/adapters $(ARGS)

test-vllm: $(VLLM_VENVS:%=%/.ready)
	for venv in $(VLLM_VENVS); do $$venv/bin/python -m pytest -v -rP tests/integrations/vllm/engine $(ARGS) || exit; done

test-vllm-ascend: $(VLLM_ASCEND_VENV)/.ready
	$(VLLM_ASCEND_VENV)/bin/python -m pytest -q tests/integrations/vllm_ascend $(ARGS)

# The tests of one file share their engines.
test-sglang: $(SGLANG_VENV)/.ready
	$(SGLANG_VENV)/bin/python -m pytest -q -n 2 --dist loadfile -m 'not slow' tests/integrations/sglang $(ARGS)

# It installs nothing: $(PYTHON) must have this package, pytest and a vLLM for the devices.
ranks:
	$(PYTHON) tools/prove_ranks.py $(ARGS)

# With -j, this builds side by side what the targets above would build one by one.
environments: $(addsuffix /.ready,$(VLLM_VENVS) $(SGLANG_VENV) $(VLLM_ASCEND_VENV) $(GPTQMODEL_VENV) $(ASCEND_VENV))

.venv-vllm-%/.ready: .ci/vllm-venv pyproject.toml
	PYTHON=$(PYTHON) .ci/vllm-venv $(@D) $*
	touch $@

$(SGLANG_VENV)/.ready: .ci/sglang-venv pyproject.toml
	PYTHON=$(PYTHON) .ci/sglang-venv $(@D)
	touch $@

# triton-ascend installs under the name `triton`, so it gets an environment of its own.
$(ASCEND_VENV)/.ready: $(VENV)/.dev
	.ci/layered-venv $(VENV) $(ASCEND_VENV) triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
	touch $@

# vLLM Ascend claims the machine for its platform as soon as it is installed, so it stays out of vLLM's environment.
$(VLLM_ASCEND_VENV)/.ready: .venv-vllm-0.35/.ready
	.ci/layered-venv $(<D) $(VLLM_ASCEND_VENV) vllm-ascend==0.35.0rc1 scipy==1.17.1
	touch $@

# GPTQModel asks for a newer torch than it needs here, so it goes in with only the packages that it imports.
$(GPTQMODEL_VENV)/.ready: $(VENV)/.dev
	.ci/layered-venv $(VENV) $(GPTQMODEL_VENV) gptqmodel==7.7.0 defuser==0.0.28 device-smi==0.5.7 logbar==0.4.15 \
		pypcre==0.6.4 threadpoolctl==3.8.0 tokenicer==0.0.14 torchao==0.18.0
	touch $@

$(VENV)/.runtime: pyproject.toml Makefile
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q '$(TORCH)'
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python -m pip install -q '$(TRITON)'
	$(BIN)/python -m pip install -q -e '.[dev,writers]'
	touch $@
