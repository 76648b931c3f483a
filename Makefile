# Every target sets up what it needs, in .venv and .servers.
PYTHON ?= python3
TORCH ?= torch==2.13.0
WORKERS ?= 4
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-all test-matrix test-gpu lint generate bench servers

demo: .venv/has-product
	$(BIN)/fr-otel demo

test: servers
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

test-all: servers
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile -m '' $(ARGS)

test-matrix: servers
	$(BIN)/python -m tests.matrix $(ARGS)

test-gpu: .venv/has-tools
	JOB_BACKEND=nccl $(BIN)/python -m pytest --numprocesses $(WORKERS) -m gpu $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/has-tools
	$(BIN)/python -m docs.reference.build
	$(BIN)/python -m dashboards.build
	$(BIN)/python -m deploy.kubernetes.build

bench: servers
	$(BIN)/python -m benchmarks $(ARGS)

servers: .venv/has-tools
	$(BIN)/python -m tests.harness.fetch_servers $(if $(CI),--strict)

.venv/has-product: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	$(PIP) --editable '.[stacks]' numpy
	touch $@

.venv/has-tools: .venv/has-product
	$(PIP) --editable '.[dev]'
	touch $@
