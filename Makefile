PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
READY := $(VENV)/.dev-installed

.PHONY: install quickstart test test-slow lint schema models

install: $(READY)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/tuneline run quickstart

test: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2

test-slow: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2 -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

schema: $(READY)
	$(BIN)/python -c "import json; from tuneline.recipe.schema import Recipe; \
	print(json.dumps(Recipe.json_schema_for_editors(), indent=1))" > docs/recipe.schema.json

models: $(READY)
	PYTHONPATH=tests HF_HUB_OFFLINE=1 $(BIN)/python tests/models/test_architectures.py
