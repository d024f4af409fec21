PYTHON ?= python3
BIN := .venv/bin
WORKERS := --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

.PHONY: install demo test test-demo test-floors lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/lightning-fer demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(WORKERS)

# The whole demo, in which every model must learn.
test-demo: install
	$(BIN)/pytest -m slow

# The same tests on the oldest versions that pyproject.toml allows.
test-floors:
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install --quiet --editable ".[dev]" $$(grep -oE '"[a-z-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | tr -d '"' | sed 's/>=/==/')
	.venv-floors/bin/pytest $(WORKERS)

bench: install
	$(BIN)/python benchmarks/compare.py $(ARGS)
