PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: setup train test lint test-default test-unit test-slow test-cluster gpu
setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On all cores, which pip does not use. A few files do not compile.
	-$(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests?/' .venv/lib envs ugp
	touch $@

train: setup
	$(BIN)/ugp train $(ARGS)

test: setup
	$(MAKE) --jobs 2 lint test-default

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-default: setup
	$(BIN)/pytest -m "not slow and not cluster" --numprocesses 2 --dist loadfile $(ARGS)

test-unit: setup
	$(BIN)/pytest tests/unit --numprocesses 2 $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow --timeout 900 $(ARGS)

test-cluster: setup
	$(BIN)/pytest -m cluster --timeout 900 $(ARGS)

gpu:
	benchmarks/gpu.sh $(WHEELS)
