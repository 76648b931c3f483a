# Every target sets up what it needs, in .venv, .venv-cuda and .servers.
PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
WORKERS ?= 4
BIN := .venv/bin
CUDA_PYTHON := .venv-cuda/bin/python
INSTALL := -m pip install --quiet --disable-pip-version-check
PIP := $(BIN)/python $(INSTALL)
STANDIN := standin=$$($(CUDA_PYTHON) -m tests.gpu.standin) && LD_PRELOAD=$$standin
GPU_TESTS = JOB_BACKEND=nccl $(CUDA_PYTHON) -m pytest --numprocesses 6 --dist loadgroup tests/gpu $(ARGS)
GPU_BENCHMARK = JOB_BACKEND=nccl $(CUDA_PYTHON) -m benchmarks.nccl $(ARGS)

.PHONY: demo test test-all test-install test-matrix test-nccl test-gpu lint generate corpus bench bench-nccl bench-gpu servers

demo: .venv/has-product
	$(BIN)/fr-otel demo

test: servers
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-all: servers
	$(BIN)/python -m tests.harness.fetch_servers --extended
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder -m '' $(ARGS)

test-install: .venv/has-tools
	$(BIN)/python -m pytest -m '' tests/test_install.py $(ARGS)

test-matrix: servers
	$(BIN)/python -m tests.matrix $(ARGS)

test-nccl: servers .venv-cuda/has-tools
	$(STANDIN) $(GPU_TESTS)

test-gpu: servers .venv-cuda/has-tools
	$(GPU_TESTS) -m ''

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

corpus: .venv/has-tools
	$(BIN)/python -m tests.harness.corpus $(ARGS)

generate: .venv/has-tools
	$(BIN)/python -m docs.reference.build
	$(BIN)/python -m dashboards.build
	$(BIN)/python -m deploy.kubernetes.build

bench: servers
	$(BIN)/python -m benchmarks $(ARGS)

bench-nccl: .venv-cuda/has-tools
	$(STANDIN) $(GPU_BENCHMARK)

bench-gpu: .venv-cuda/has-tools
	$(GPU_BENCHMARK)

# Where PYTHONDONTWRITEBYTECODE is set, every agent of every test would compile the package anew.
servers: .venv/has-tools
	$(BIN)/python -m compileall -q fr_otel tests
	$(BIN)/python -m tests.harness.fetch_servers $(if $(CI),--strict)

.venv/has-product: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	$(PIP) --editable . numpy
	touch $@

.venv/has-tools: .venv/has-product
	$(PIP) --editable '.[dev]'
	touch $@

.venv-cuda/has-tools: pyproject.toml
	test -x $(CUDA_PYTHON) || $(PYTHON) -m venv .venv-cuda
	$(CUDA_PYTHON) $(INSTALL) '$(CUDA_TORCH)' --editable . numpy pytest pytest-timeout pytest-xdist pyyaml
	touch $@
