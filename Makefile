PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
EXTRAS := dev,benchmark

# DVC runs whichever `python` comes first.
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1
export MLFLOW_DISABLE_TELEMETRY := true
export ORT_DISABLE_TELEMETRY := 1

# The tests start Python hundreds of times, so it must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := "$(BIN)/pytest" --numprocesses 2 --dist loadfile --no-loadscope-reorder

# What `make test-quick` runs: some tests of every package, about a minute in all. A file belongs
# here if it takes at most a few seconds, and runs no DVC or MLflow.
QUICK := \
	api/test_arithmetic.py \
	backends/ort/test_optimizer_levels.py backends/targets/test_table.py \
	calibration/sensitivity calibration/test_collect.py \
	cli core data \
	evaluation/test_indices.py evaluation/test_report.py evaluation/test_speed.py \
	export graph \
	quantizer/test_main.py quantizer/selection/test_select.py quantizer/costs quantizer/fitting \
	quantizer/refinement/test_algebra.py quantizer/architectures/test_names.py \
	released/test_interface.py released/test_pass_orders.py \
	runtime \
	tasks/test_classification.py tasks/test_detection.py tasks/test_registry.py \
	transforms/test_normalize.py utils \
	workflow/test_config.py workflow/test_ranking.py workflow/test_sources.py

.PHONY: run test-quick test test-full test-rknn suite lint ui

run: .venv/installed
	"$(BIN)/dvc" repro

test-quick: .venv/installed
	$(PYTEST) $(addprefix tests/,$(QUICK))

test: .venv/installed
	$(PYTEST)

# Needs Debian, with chromium, espeak-ng, npm, qemu-aarch64, unshare and ip on the PATH. It downloads
# a few small models, and the vendors' runtimes, whose licences are in docs/guides/targets.md.
test-full: .venv/installed-full build/runtimes/installed
	$(PYTEST) -m full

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
	"$(BIN)/ptqflow" ui $(if $(PORT),--port $(PORT))

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

.venv/installed-full: .venv/installed
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[browser,optuna,ray]"
	touch $@

build/runtimes/installed: tests/backends/vendors/install.sh constraints.txt | .venv/installed
	tests/backends/vendors/install.sh build/runtimes vendors onnxruntime-1.16.3 onnxruntime-1.19.2 arm libraries loaders web
	touch $@

build/runtimes/rknn/python: tests/backends/vendors/install.sh | .venv/installed
	tests/backends/vendors/install.sh build/runtimes rknn
