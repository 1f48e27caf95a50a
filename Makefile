PYTHON ?= python3
BIN = .venv/bin
NEWEST = .venv-newest
PYTEST = pytest -q -n 2 --dist worksteal
# `accelerate launch` gives a process one thread unless it is told otherwise.
THREADS ?= $(or $(OMP_NUM_THREADS),$(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN))

.PHONY: demo test test-slow test-newest lint gpu-wheels gpu-check

demo: .venv/installed
	$(BIN)/accelerate launch --num_cpu_threads_per_process $(THREADS) recipes/adapt.py

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

test-slow: .venv/installed
	$(BIN)/pytest -q -m slow

# Tests what `pip install .` would take today, in a new environment. If all passes, those become the tested versions.
test-newest:
	$(PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/pip install -q -e '.[test,lint]'
	OMP_NUM_THREADS=1 $(NEWEST)/bin/$(PYTEST)
	echo '# The versions that were tested. `make test-newest` writes this file.' > constraints.txt
	$(NEWEST)/bin/pip freeze --exclude-editable | grep -vE '^(nvidia|cuda)-' >> constraints.txt

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-wheels: .venv/installed
	$(BIN)/python -m benchmarks.gpu_check.wheels $(if $(GPU_PYTHON),--python_version $(GPU_PYTHON))

# With the machine's own Python and torch, since it may have no network. See docs/gpu-check.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(PARTS) $(if $(REHEARSE),--rehearse)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[test,lint]'
	touch $@
