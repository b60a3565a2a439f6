# Every target creates the environment it needs. Pass more to pytest or the benchmarks with ARGS="...".
PYTHON ?= python3
PYTEST = -m pytest -n auto --maxprocesses 4 --dist worksteal
INSTALL = -m pip install --quiet --constraint constraints.txt
RUNTIMES = onnxruntime onnxruntime-gpu onnxruntime-training onnxruntime-training-cpu

.PHONY: demo test test-slow test-untuned test-training test-lowest lint docs bench setup setup-training dist
.PRECIOUS: .venv/with-%

demo: .venv/with-sklearn
	.venv/bin/python examples/demo.py $(ARGS)

test: setup
	.venv/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	.venv/bin/python $(PYTEST) -m slow $(ARGS)

test-untuned: setup
	ORTBRIDGE_TUNING=0 .venv/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-training: setup-training
	.venv-training/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-lowest: .venv-lowest/ready
	.venv-lowest/bin/python $(PYTEST) -m "not slow" $(ARGS)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv/with-docs
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build --strict

bench: .venv/with-bench
	.venv/bin/python -m benchmarks $(ARGS)

dist: setup
	.venv/bin/python -m build

setup: .venv/with-dev

setup-training: .venv-training/ready

.venv/bin/python .venv-training/bin/python .venv-lowest/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/with-%: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable ".[$*]"
	touch $@

# The recipe of docs/installation.md.
.venv-training/ready: pyproject.toml constraints.txt | .venv-training/bin/python
	.venv-training/bin/python $(INSTALL) --editable ".[dev]"
	.venv-training/bin/python -m pip uninstall --quiet --yes $(RUNTIMES)
	.venv-training/bin/python $(INSTALL) onnxruntime-training-cpu==1.19.2
	touch $@

# TORCH=lowest lowers torch too, which on Linux downloads its CUDA libraries.
.venv-lowest/ready: pyproject.toml constraints.txt .ci/lowest.py | .venv-lowest/bin/python
	$(PYTHON) .ci/lowest.py $(if $(filter lowest,$(TORCH)),,constraints.txt) > .venv-lowest/constraints.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/constraints.txt --editable ".[dev]"
	touch $@
