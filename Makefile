PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests' models are tiny, so a process for each core beats threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --ignore tests/vllm

.PHONY: quickstart test test-slow test-ranks test-gpu test-vllm lint bench

quickstart: .venv/installed
	$(BIN)/maxent-lightning fit --config configs/quickstart.yaml --checkpoint.overwrite true

test: .venv/installed-dev
	$(PYTEST) --numprocesses auto --maxprocesses 8

test-slow: .venv/installed-dev
	$(PYTEST) -m "slow and not (ranks or gpu)"

test-ranks: .venv/installed-dev
	$(PYTEST) -m "ranks and not gpu"

test-gpu: .venv/installed-dev
	$(PYTEST) -m gpu

test-vllm:
	venv=$$(bash .ci/vllm/install.sh) && "$$venv/bin/python" -m pytest tests/vllm -m "vllm and not gpu"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

GSM8K ?= $(MAXENT_DATA_DIR)/gsm8k_test.jsonl
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.against_trl "$(GSM8K)" $(ARGS)

# torch goes in first and alone, so that no other package chooses a build for it.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
