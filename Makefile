# `make serve MODEL=name ARGS="--port 9000"` passes a model and flags on.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
NATIVE := $(wildcard engine/kernels/native/*)

.PHONY: serve test chaos lint install install-dev kernels proto pins clean

serve: install
	@exec $(BIN)/warmturn serve $(MODEL) $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

# `make chaos SEED=7 CHAOS_SECONDS=60` repeats a schedule, or shortens it.
CHAOS_SECONDS ?= 600
chaos: install-dev
	CHAOS_SECONDS=$(CHAOS_SECONDS) CHAOS_SEED=$(or $(SEED),$$$$) $(BIN)/pytest tests/chaos --timeout 0 -s

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed
install-dev: .venv/installed-dev

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Warmturn needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# A failed compile does not fail the install, so an extension from older sources must go first.
.venv/installed: pyproject.toml constraints.txt setup.py $(NATIVE) | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	@rm -f engine/kernels/*.so
	@$(PIP) pip setuptools
	@$(PIP) --no-build-isolation --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	@$(PIP) --no-build-isolation --editable '.[dev]'
	@touch $@

# Rebuilds the C++ extension, showing the compiler's messages.
kernels: install
	$(BIN)/python setup.py build_ext --inplace --force

proto: install-dev
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src src/warmturn/wire/*.proto

# Pins what .venv holds now. The +cpu suffix is dropped so that any build of that torch will do.
pins:
	(echo '# The versions that development and CI use. Written by `make pins`.'; \
	 $(BIN)/python -m pip freeze --all --exclude-editable | sed 's/+cpu$$//') > constraints.txt

clean:
	rm -rf .venv build dist src/*.egg-info engine/kernels/*.so
