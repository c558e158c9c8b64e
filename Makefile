# Each target sets up its own virtual environment. Pass options as ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install

.PHONY: demo test bench notebooks lint

demo: $(VENV)/has-demo
	$(BIN)/python examples/denoise.py $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python -m pytest $(ARGS)

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.layers $(ARGS)

# Runs the notebooks and stores their outputs. With ARGS= it only runs them.
notebooks: ARGS ?= --inplace
notebooks: $(VENV)/has-notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute $(ARGS) notebooks/*.ipynb

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# PINS adds requirements, such as PINS="jax==0.10.2".
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --quiet --editable ".[$*]" $(PINS)
	touch $@
