PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin
READY := .venv/.installed
SIMULATED := $(BIN)/python -m fixtures.simulated_gpu $(BIN)/python

.PHONY: demo test test-cpu simulated-gpu test-simulated-gpu test-slow test-gpu test-elastic test-oldest fuzz lint bench

demo: $(READY)
	$(BIN)/python -m fixtures.demo

test: test-cpu test-simulated-gpu

test-cpu: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m "not gpu and not slow"

simulated-gpu: $(READY)
	$(BIN)/python -m fixtures.simulated_gpu

test-simulated-gpu: $(READY)
	$(SIMULATED) -m pytest -q -n 2 -m "gpu and not slow" -rs

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m "slow and not gpu"
	$(SIMULATED) -m pytest -q -n 2 -m "slow and gpu" -rs

test-gpu: $(READY)
	@$(BIN)/python -m benchmarks.gpu_report

test-elastic: $(READY)
	CKPT_WHOLE_MATRIX=1 $(BIN)/python -m pytest -q tests/trainer/test_elastic.py

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest -q -n 2 --dist loadgroup -m "not slow"

fuzz: $(READY)
	$(BIN)/python -m fixtures.fuzz --rounds 100000

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.merge
	$(BIN)/python -m benchmarks.methods
	$(BIN)/python -m benchmarks.quantized_bases
	$(BIN)/python -m benchmarks.shard_formats
	$(BIN)/python -m benchmarks.verify
	$(BIN)/python -m benchmarks.validate
	$(BIN)/python -m benchmarks.consolidate
	$(BIN)/python -m benchmarks.train
	$(BIN)/python -m benchmarks.train_kinds
	$(BIN)/python -m benchmarks.tokenizing
	$(BIN)/python -m benchmarks.kills
	$(SIMULATED) -m benchmarks.estimate --parts gpu
	$(BIN)/python -m benchmarks.estimate --parts speed reported accuracy
	$(BIN)/python -m benchmarks.long_loss
	$(BIN)/python -m benchmarks.many_tensors
	$(BIN)/python -m benchmarks.sweep

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv-oldest/.installed: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -c constraints-oldest.txt -e '.[test]'
	touch $@
