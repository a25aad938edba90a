PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PORT ?= 5000
EXTRAS := dev,benchmark

# DVC runs whichever `python` comes first.
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1
export MLFLOW_DISABLE_TELEMETRY := true
export ORT_DISABLE_TELEMETRY := 1

.PHONY: run test test-full suite lint ui

run: .venv/installed
	"$(BIN)/dvc" repro

test: .venv/installed
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile

# Needs chromium, espeak-ng, unshare and ip on the PATH, and downloads a few small models.
test-full: .venv/installed-full
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile -m full

# ARGS names the folders of images, and may pick models: see docs/benchmarks.md.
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
