PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard loader/native/*.* loader/native/*/* readers/native/*/*)

# The order of rows, the scheduler, and what earlier releases stored.
QUICK_TESTS := tests/golden/test_states.py tests/loader/order \
	tests/loader/engine tests/loader/batch tests/test_layout.py

# Each environment in tests/compat, and what runs in it.
COMPAT := oldest oldest-trainer newest-torch newest-python
TESTS_each := $(QUICK_TESTS) $(addprefix tests/loader/,dataloader runtime records/test_tokenize.py)
TESTS_oldest := $(TESTS_each) $(addprefix tests/loader/,report promises/test_datasets.py) \
	$(addprefix tests/frameworks/test_,accelerate.py lightning.py torchdata.py versions.py)
TESTS_oldest-trainer := $(addprefix tests/frameworks/test_,trainer.py evaluation.py causal_lm.py) \
	tests/readers/find/test_tables.py
TESTS_newest-torch := $(TESTS_each)
TESTS_newest-python := $(TESTS_each)
CONDA ?= micromamba

# A wheel serves one version of Python, so each has a folder, which keeps its compiled kernels.
WHEEL := build/wheel/$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("SOABI"))')
DIST ?= dist

.PHONY: demo test quick lint wheel compat $(COMPAT:%=compat-%)

demo: $(VENV)/.ringfeed
	$(BIN)/ringfeed demo

# A file's tests stay together, as they share launched jobs. xdist would run the files with the
# fewest tests last, and those are the slowest, so one core would idle at the end.
test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

quick: $(VENV)/.test
	$(BIN)/pytest --quiet --numprocesses=2 $(QUICK_TESTS)

# Without bytecode, each of the tests' many processes would compile all that it imports.
test quick lint: export PYTHONDONTWRITEBYTECODE =

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $$(find loader readers tests -name '*.h' -o -name '*.cpp')

wheel: $(WHEEL)/.tools
	rm -rf $(WHEEL)/plain $(WHEEL)/repaired
	. $(WHEEL)/tools/bin/activate && \
	pip wheel --quiet --no-deps --no-build-isolation --check-build-dependencies \
		--config-settings=build-dir=$(WHEEL)/kernels --wheel-dir=$(WHEEL)/plain . && \
	auditwheel repair --wheel-dir=$(WHEEL)/repaired $(WHEEL)/plain/*.whl
	mkdir -p $(DIST)
	cp $(WHEEL)/repaired/*.whl $(DIST)

$(WHEEL)/.tools:
	$(PYTHON) -m venv --clear $(WHEEL)/tools
	$(WHEEL)/tools/bin/pip install --quiet auditwheel cmake nanobind ninja patchelf scikit-build-core
	touch $@

compat: $(COMPAT:%=compat-%)

# The wheel is installed with no compiler on the path, and must leave the environment's torch alone.
$(COMPAT:%=compat-%): compat-%: build/compat/%/.made
	rm -rf $(<D)/dist
	$(MAKE) wheel PYTHON=$(<D)/bin/python DIST=$(<D)/dist
	PATH= $(<D)/bin/python -m pip uninstall --quiet --yes ringfeed
	PATH= $(<D)/bin/python -m pip install --quiet --no-index $(<D)/dist/*.whl
	$(<D)/bin/python --version
	$(<D)/bin/python -m pip list | grep -iE '^(accelerate|lightning|numpy|pillow|pyarrow|tokenizers|torch|transformers)'
	$(<D)/bin/python -m pytest --quiet $(TESTS_$*)

build/compat/%/.made: tests/compat/%.yml
	rm -rf $(@D)
	$(CONDA) env create --quiet --yes --prefix=$(CURDIR)/$(@D) --file=$<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ringfeed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.test: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile $(TORCH) --editable ".[test]"
	touch $@ $(VENV)/.ringfeed
