# Every target creates the environment it needs. Pass more to pytest or the benchmarks with ARGS="...".
PYTHON ?= python3
export ORT_DISABLE_TELEMETRY = 1
PYTEST = -m pytest -n auto --maxprocesses 4 --dist worksteal
INSTALL = -m pip install --quiet --constraint constraints.txt
# A few packages that go ahead of .venv's own on the path, in place of a whole environment.
OVERLAY = .venv/bin/python $(INSTALL) --no-deps --upgrade --target
DEVICE_TESTS = .venv/bin/python $(PYTEST) tests/devices $(ARGS)
DEVICE ?= webgpu
RUNTIMES = onnxruntime onnxruntime-gpu onnxruntime-training onnxruntime-training-cpu

.PHONY: demo test test-slow test-untuned test-training test-lowest lint docs bench setup setup-training dist
.PHONY: test-cuda-host test-webgpu test-openvino test-optimum gpu-report
.PRECIOUS: .venv/with-%

demo: .venv/with-sklearn
	.venv/bin/python examples/demo.py $(ARGS)

test: setup
	.venv/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: setup .venv/with-slow
	.venv/bin/python $(PYTEST) -m slow $(ARGS)

test-untuned: setup
	ORTBRIDGE_TUNING=0 .venv/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-training: setup-training
	.venv-training/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-lowest: setup .venv-lowest/ready
	PYTHONPATH=$(CURDIR)/.venv-lowest/packages .venv/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-cuda-host: setup .venv-cuda/driver/libcuda_stand_in.so
	PYTHONPATH=$(CURDIR)/.venv-cuda/packages LD_LIBRARY_PATH=$(CURDIR)/.venv-cuda/driver \
		ORTBRIDGE_TEST_DEVICE=cuda-stand-in $(DEVICE_TESTS)

test-webgpu: setup .venv-webgpu/ready
	PYTHONPATH=$(CURDIR)/.venv-webgpu/packages ORTBRIDGE_TEST_DEVICE=webgpu .ci/software-vulkan $(DEVICE_TESTS)

test-openvino: setup .venv-openvino/ready
	PYTHONPATH=$(CURDIR)/.venv-openvino/packages ORTBRIDGE_TEST_DEVICE=OpenVINOExecutionProvider $(DEVICE_TESTS)

# The plugins of .venv's own huggingface_hub are missing from the older one.
test-optimum: setup .venv-optimum/ready
	PYTHONPATH=$(CURDIR)/.venv-optimum/packages PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		.venv/bin/python -m pytest -m slow tests/architectures/test_optimum.py $(ARGS)

gpu-report: setup .venv-$(firstword $(subst :, ,$(DEVICE)))/ready
	PYTHONPATH=$(CURDIR)/$(dir $(lastword $^))packages .venv/bin/python -m tests.devices.report $(DEVICE) $(ARGS)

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

.venv/bin/python .venv-training/bin/python:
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
.venv-lowest/ready: pyproject.toml .ci/lowest.py | setup
	rm -rf $(@D)
	.venv/bin/python -m pip install --quiet --no-compile --target $(@D)/packages \
		$$(.venv/bin/python .ci/lowest.py $(if $(filter lowest,$(TORCH)),,torch))
	touch $@

.venv-cuda/ready: | setup
	$(OVERLAY) .venv-cuda/packages "onnxruntime-gpu==1.32.*"
	touch $@

.venv-webgpu/ready: | setup
	$(OVERLAY) .venv-webgpu/packages "onnxruntime-ep-webgpu==0.4.*"
	touch $@

.venv-openvino/ready: | setup
	$(OVERLAY) .venv-openvino/packages "onnxruntime-openvino==1.24.*"
	touch $@

.venv-optimum/ready: | setup
	$(OVERLAY) .venv-optimum/packages "optimum-onnx==0.1.*" "optimum==2.3.*" "transformers==4.57.*" \
		"tokenizers==0.22.*" "huggingface_hub==0.36.*" requests urllib3 charset_normalizer idna certifi
	touch $@

# Of CUDA, only the headers are needed.
.venv-cuda/driver/libcuda_stand_in.so: .venv-cuda/ready $(addprefix tests/devices/cuda_stand_in/,build.py driver.c)
	$(OVERLAY) .venv-cuda/headers "nvidia-cuda-runtime==13.0.*" "nvidia-cuda-crt==13.0.*"
	PYTHONPATH=.venv-cuda/packages .venv/bin/python tests/devices/cuda_stand_in/build.py \
		$(@D) .venv-cuda/headers/nvidia/cu13/include
