PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --compile-bytecode --python $(BIN)/python

.PHONY: demo test test-slow lint docs benchmark

demo: .venv/.installed
	$(BIN)/vitproof harden --data demo --out demo-out

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.installed
	$(BIN)/python docs/generate_api.py

# imagecorruptions-imaug depends on a second OpenCV package, so it is installed without its dependencies.
benchmark: .venv/.installed
	$(INSTALL) numba scikit-image
	$(INSTALL) --no-deps imagecorruptions-imaug
	$(BIN)/python benchmarks/run.py

# Each step writes its marker file last, so the next `make` retries a step that failed.

# $(PYTHON) runs outside the checkout, where a pyenv shim does not require the version in .python-version.
.uv/.installed:
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv
	touch $@

# uv finds or downloads the interpreter that .python-version names.
.venv/.created: .python-version | .uv/.installed
	$(UV) venv --clear .venv
	touch $@

.venv/.installed: pyproject.toml .venv/.created
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml .venv/.created
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.installed
