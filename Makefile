PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard loader/native/*.* loader/native/*/* readers/native/*/*)

.PHONY: demo test lint

demo: $(VENV)/.ringfeed
	$(BIN)/ringfeed demo

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.ringfeed: $(VENV)/.torch $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.torch $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@ $(VENV)/.ringfeed
