PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench gpu gpu-multi

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[deepspeed,dev]"
	touch $@

datasets/demo/manifests/000001.json: | install
	$(BIN)/dytag generate datasets/demo --like enron --scale 0.02

demo: datasets/demo/manifests/000001.json | install
	$(BIN)/dytag train data.path=datasets/demo run.dir=runs/demo cluster.workers=2 train.epochs=3

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --durations 15

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks

# These install nothing, so that they also run on a machine without a network.
GPU_PYTHON := $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

gpu:
	$(GPU_PYTHON) -m benchmarks.gpu

gpu-multi:
	$(GPU_PYTHON) -m benchmarks.gpu --several
