# Each target makes its own virtual environment, and fills it again when pyproject.toml changes.
PYTHON ?= python3

GPU_TESTS = tests/test_gpu.py tests/test_cuda_graphs.py tests/test_stream_races.py tests/test_gpu_commands.py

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
