PYTHON ?= python3
# dvc runs the stages with whichever `python` is first on the path.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Compiling only the modules that are used saves minutes, as long as they are kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup repro test test-slow lint bench race floats sizes blocks chats

setup: .venv/.installed

.venv/.installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bitfold needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -r requirements.lock
	.venv/bin/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

repro: setup
	.venv/bin/dvc repro
	@echo && .venv/bin/bitfold summary

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

PYTEST = .venv/bin/pytest -n auto --maxprocesses 8 --dist worksteal

test: lint
	$(PYTEST) -m "not slow"

# Downloads five small models, builds the wheel, starts DVC and torchrun, and sweeps whole runs.
test-slow: setup
	$(PYTEST) -m slow

PEERS = runs/peers/env

$(PEERS)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet -r $<
	touch $@

# For local text: make bench ARGS="--train c4.jsonl --test wiki.test.raw"
bench: setup $(PEERS)/.installed
	.venv/bin/python -m benchmarks.versus $(ARGS)

$(PEERS)/any_maker.so: benchmarks/peers/any_maker.c $(PEERS)/.installed
	$(CC) -shared -fPIC -o $@ $<

race floats: setup $(PEERS)/any_maker.so
	LD_PRELOAD=$(CURDIR)/$(PEERS)/any_maker.so .venv/bin/python -m benchmarks.$@ $(ARGS)

# Needs llama.cpp on the path.
sizes: setup $(PEERS)/.installed
	.venv/bin/python -m benchmarks.sizes --peer-python $(PEERS)/bin/python $(ARGS)

# These need llama.cpp too, and texts in ARGS: see docs/results.md.
blocks chats: setup
	.venv/bin/python -m benchmarks.$@ $(ARGS)
