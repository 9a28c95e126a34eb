PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-elastic lint bench

demo: $(READY)
	$(BIN)/python -m fixtures.demo

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup

test-elastic: $(READY)
	CKPT_WHOLE_MATRIX=1 $(BIN)/python -m pytest -q tests/trainer/test_elastic.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.merge
	$(BIN)/python -m benchmarks.validate
	$(BIN)/python -m benchmarks.consolidate
	$(BIN)/python -m benchmarks.train
	$(BIN)/python -m benchmarks.kills

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
