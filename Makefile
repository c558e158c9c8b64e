# Each target sets up its own virtual environment. Pass options as ARGS="...".
PYTHON ?= python3
# DEVICE=cuda13, cuda12 or tpu installs JAX for that accelerator, in an environment of its own.
DEVICE =
VENV ?= .venv$(addprefix -,$(DEVICE) $(filter h100,$(MAKECMDGOALS)))
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install
# Without this, JAX falls back on the CPU.
NEEDS_DEVICE = $(if $(DEVICE),$(BIN)/python -c "import jax; jax.devices('$(DEVICE:cuda%=gpu)')")

# Workers would compete for an accelerator's memory.
PYTEST = $(BIN)/python -m pytest $(if $(DEVICE),,--numprocesses=auto --maxprocesses=8 --dist=worksteal)

.PHONY: demo test sweep bench prices h100 notebooks lint

demo: $(VENV)/has-demo
	$(NEEDS_DEVICE)
	$(BIN)/python examples/denoise.py $(ARGS)

test: $(VENV)/has-test
	$(NEEDS_DEVICE)
	$(PYTEST) -m "not sweep" $(ARGS)

# The long runs over seeds, dtypes and settings, of which `make test` takes only a sample.
sweep: $(VENV)/has-test
	$(NEEDS_DEVICE)
	$(PYTEST) -m sweep $(ARGS)

bench: $(VENV)/has-bench
	$(NEEDS_DEVICE)
	$(BIN)/python -m benchmarks.layers $(ARGS)

# Fits the planner's table of prices to the stored timings. ARGS="--layers N" first times more.
prices: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.prices $(ARGS)

# Compiles the benchmark's layers for an H100, which need not be there. It needs ptxas.
h100: $(VENV)/has-h100
	$(BIN)/python -m benchmarks.h100 $(ARGS)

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
	$(INSTALL) --quiet --editable ".[$*]" $(DEVICE:%="jax[%]") $(PINS)
	touch $@
