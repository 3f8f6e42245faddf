# Each target makes its own virtual environment, and fills it again when pyproject.toml changes.
PYTHON ?= python3

GPU_TESTS = $(patsubst %,tests/test_%.py,gpu cuda_graphs stream_races gpu_commands faults neighbours awkward_models)

.PHONY: demo test lint

demo: .venv-demo/installed
	.venv-demo/bin/python -m fxdp report examples/mesh_autoencoder.py
	.venv-demo/bin/python examples/mesh_autoencoder.py

# Virtual devices need a process that sees no GPU, so the tests for real ones run apart.
test: .venv/installed
	CUDA_VISIBLE_DEVICES= .venv/bin/python -m pytest -q -n 2
	@if .venv/bin/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then \
		.venv/bin/python -m pytest -q $(GPU_TESTS); fi

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -e ".[test,lint]"
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install -e . numpy
	touch $@
