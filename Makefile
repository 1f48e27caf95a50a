PYTHON ?= python3
BIN = .venv/bin
# `accelerate launch` gives a process one thread unless it is told otherwise.
THREADS ?= $(or $(OMP_NUM_THREADS),$(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN))

.PHONY: demo test test-slow lint gpu-check

demo: .venv/installed
	$(BIN)/accelerate launch --num_cpu_threads_per_process $(THREADS) recipes/dru.py

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

test-slow: .venv/installed
	$(BIN)/pytest -q -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/speed.md says how to install the kernels that the benchmarks compare with.
gpu-check: .venv/installed
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'gpu-check needs a CUDA device'"
	$(BIN)/pytest -q -m gpu
	$(BIN)/pytest -q tests/methods/test_replays.py tests/recipe -k "replays or presets_run or launched or another_models"
	$(BIN)/python -m benchmarks.attention --device cuda --dtype bf16 --batch_size 8
	$(BIN)/python -m benchmarks.step --device cuda --sizes paper --tasks dru mrt --batch_size 8
	$(BIN)/python -m benchmarks.loading --device cuda

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@
