PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PORT ?= 5000
EXTRAS := dev,benchmark

# DVC runs whichever `python` comes first.
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1
export MLFLOW_DISABLE_TELEMETRY := true
export ORT_DISABLE_TELEMETRY := 1

.PHONY: run test test-full test-rknn suite lint ui

run: .venv/installed
	"$(BIN)/dvc" repro

test: .venv/installed
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile

# Needs Debian, with chromium, espeak-ng, qemu-aarch64, unshare and ip on the PATH. It downloads a
# few small models, and the vendors' runtimes, whose licences are in docs/guides/targets.md.
test-full: .venv/installed-full build/runtimes/installed
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile --no-loadscope-reorder -m full

# Rockchip's toolkit needs PyTorch, and so has a command of its own.
test-rknn: .venv/installed build/runtimes/rknn/python
	"$(BIN)/pytest" -m rknn

# ARGS names the folders of images, and may pick models: see docs/contributing.md.
suite: .venv/installed
	"$(BIN)/python" -m benchmarks.suite $(ARGS)

lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

ui: .venv/installed
	MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false "$(BIN)/mlflow" ui --backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --port $(PORT) --workers 1

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

.venv/installed-full: .venv/installed
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[browser,optuna,ray]"
	touch $@

build/runtimes/installed: tests/backends/vendors/install.sh constraints.txt | .venv/installed
	tests/backends/vendors/install.sh build/runtimes vendors onnxruntime-1.16.3 onnxruntime-1.19.2 arm libraries
	touch $@

build/runtimes/rknn/python: tests/backends/vendors/install.sh | .venv/installed
	tests/backends/vendors/install.sh build/runtimes rknn
