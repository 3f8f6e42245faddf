# Each target makes its own virtual environment, and fills it again when pyproject.toml changes.
PYTHON ?= python3
# `make test TORCH=2.16` or `TORCH=2.14.1` keeps that release, and the torchvision that fits it, in .venv-torch-*.
TORCH =
VENV = .venv$(if $(TORCH),-torch-$(TORCH))
# `make test TESTS=tests/test_api.py` passes these arguments to pytest.
TESTS =

# `make test-split SPLIT=4` shows the card as four devices.
SPLIT = 2

.PHONY: demo test test-split lint

demo: .venv-demo/installed
	.venv-demo/bin/python -m fxdp report examples/mesh_autoencoder.py
	.venv-demo/bin/python examples/mesh_autoencoder.py

# Virtual devices need a process that sees no GPU, so the tests for real ones run apart.
test: $(VENV)/installed
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/python -m pytest -q -n 2 --dist=worksteal $(TESTS)
	@if $(VENV)/bin/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then \
		$(VENV)/bin/python -m pytest -q -m gpu $(TESTS); fi

# The tests for several GPUs on one card.
test-split: $(VENV)/installed
	PYTHON=$(VENV)/bin/python SPLIT=$(SPLIT) tests/support/split_card/test-both-modes $(TESTS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

# pip would compile every file on one core, also the libraries' own tests. A few of torch's files need a later Python.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --no-compile -e ".[test,lint]" $(if $(TORCH),"torch==$(TORCH).*")
	$(VENV)/bin/python -m compileall -qq -j 0 -x /tests/ $(VENV)/lib fxdp passes benchmarks || true
	touch $@

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install -e . numpy
	touch $@
