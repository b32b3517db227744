PYTHON ?= python3
BIN := .venv/bin

# The drivers' device files tell which GPU bindings this machine needs.
GPU_EXTRAS := $(if $(wildcard /dev/kfd),hip) $(if $(wildcard /dev/nvidiactl),cuda)
EXTRAS ?= $(strip dev $(GPU_EXTRAS))

comma := ,
space := $(subst ,, )

PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(TEST_OPTIONS)

.PHONY: install run test test-slow test-cover lint

install: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(subst $(space),$(comma),$(EXTRAS))]'
	touch $@

run: install
	$(BIN)/tilepick up

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow --timeout 1800

# Every test, with the whole of each cover that the others sample. The first step adds PyTorch and NVRTC to .venv.
test-cover: install
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[ci]'
	TILEPICK_TEST_COVER=full $(PYTEST) -m '' --timeout 7200

# mypy needs the root under its package name, whatever the checkout is called.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find kernels client examples tests/rigs -name '*.[ch]pp' -o -name '*.h')
	$(BIN)/lint-imports
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/tilepick" && cd "$$link" && \
		"$(CURDIR)/$(BIN)/mypy" --config-file tilepick/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" tilepick
