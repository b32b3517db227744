PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/tilepick up

test: install
	$(BIN)/pytest -q -n auto --maxprocesses 8

# mypy needs the root under its package name, whatever the checkout is called.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	link=$$(mktemp -d) && ln -s "$(CURDIR)" "$$link/tilepick" && cd "$$link" && \
		"$(CURDIR)/$(BIN)/mypy" --config-file tilepick/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" tilepick
