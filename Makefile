PYTHON ?= python3
VENV ?= .venv
PINS ?=
ARGS ?=

.PHONY: train test lint install

train: install
	$(VENV)/bin/python examples/train.py $(ARGS)

test: install
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 12 $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[test,lint]" $(PINS)
	touch $@
