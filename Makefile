PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard loader/native/*.* loader/native/*/* readers/native/*/*)

# The order of rows, the scheduler, and what earlier releases stored.
QUICK_TESTS := tests/golden/test_states.py tests/golden/test_interface.py tests/loader/order \
	tests/loader/scheduler tests/loader/memory tests/loader/tensors tests/test_layout.py

.PHONY: demo test quick lint

demo: $(VENV)/.ringfeed
	$(BIN)/ringfeed demo

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

quick: $(VENV)/.test
	$(BIN)/pytest --quiet --numprocesses=2 $(QUICK_TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $$(find loader readers tests -name '*.h' -o -name '*.cpp')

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
