# Every target but gpu-check first builds .venv from the tested versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
# Packages are compiled on first import, which is quicker than compiling them all, provided that the result is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format bench bench-learning gpu-check pins

demo: .venv/.installed
	rm -rf demo
	$(BIN)/pawl init tickets demo
	$(BIN)/pawl train demo/config.yaml

# The models are tiny, so a process for each core is faster than threads.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/python tools/settings_page.py
	$(BIN)/python -m tests.promises.surface

# For options: make bench ARGS=--help
bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks.step_time $(ARGS)

bench-learning: .venv/.installed-dev
	$(BIN)/python -m benchmarks.learning $(ARGS)

# This installs nothing, as a GPU machine may have no network and a torch of its own. For options: ARGS=--help
gpu-check:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# After upgrading a package in .venv, and once the tests pass.
pins:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
