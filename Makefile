# Each target sets up what it needs in $(VENV). All that it takes is Python 3.14+ and a C compiler.
# The Python of .python-version is the default wherever it is installed. Each version has its own environment.
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -c '' 2>/dev/null && echo $(PINNED) || echo python3)
VENV ?= .venv$(if $(filter-out $(PINNED),$(PYTHON)),-$(notdir $(PYTHON)))
BIN := $(VENV)/bin
# The pytest markers that `make test` selects. CI also runs the slow tests.
MARKERS ?= not slow
# The filter hides a notice that setuptools prints at every editable install.
INSTALL := PYTHONWARNINGS="ignore:Editable installation" $(BIN)/python -m pip install -q --no-build-isolation -e
KERNELS := $(wildcard $(foreach suffix,pyx pxd pxi,fastadv/*.$(suffix) fastadv/_backend/cython/*.$(suffix)))

.PHONY: demo test lint docs bench figures credit flights tablets ames digits
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/built
	$(BIN)/python examples/demo.py

test: $(VENV)/built $(VENV)/extra-test
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "$(MARKERS)"

lint: $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(KERNELS)
	$(BIN)/mypy

# From nothing, since a cached page would not repeat its warnings.
docs: $(VENV)/built $(VENV)/extra-docs
	rm -rf docs/generated build/docs
	$(BIN)/python -m sphinx -q --fail-on-warning docs build/docs
	@echo "The manual is at build/docs/index.html"

bench: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/run.py $(ARGS)

figures: $(VENV)/built $(VENV)/extra-plot
	$(BIN)/python examples/paper.py

credit flights tablets ames digits: $(VENV)/built $(VENV)/extra-examples
	$(BIN)/python examples/$@.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The build tools go into the environment, so that a second install recompiles only what changed.
$(VENV)/built: pyproject.toml setup.py $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install -q -U pip "setuptools>=84" "Cython>=3.3" "scipy>=1.18"
	$(INSTALL) .
	touch $@

$(VENV)/extra-%: pyproject.toml | $(VENV)/built
	$(INSTALL) ".[$*]"
	touch $@
