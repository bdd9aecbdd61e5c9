PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-cluster test-gpu test-triton soak fuzz lint

demo: $(VENV)/.installed
	$(BIN)/paceline run examples/gpt.py $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m 'not cluster and not slow' -n 3 --dist worksteal $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m 'slow and not cluster' -n 3 --dist worksteal $(ARGS)

test-cluster: $(VENV)/.installed-cluster
	$(BIN)/python -m pytest -m cluster $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m gpu tests/gpu $(ARGS)
	$(BIN)/paceline bench gpu

# Triton is installed in a folder of its own, since PyTorch imports it wherever it can be found.
test-triton: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/triton 'triton~=3.7.0'
	TRITON_INTERPRET=1 PYTHONPATH=$(VENV)/triton $(BIN)/python -m pytest -m triton tests/gpu $(ARGS)

soak: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

# Atheris is installed in a folder of its own, since it has no wheel for some platforms.
FUZZ := PYTHONPATH=tests:$(VENV)/atheris $(BIN)/python
FUZZ_LIMITS := -max_total_time=600 -rss_limit_mb=2048 -malloc_limit_mb=512
fuzz: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/atheris 'atheris~=3.0'
	$(FUZZ) tests/fuzz/fuzz_codec.py $(FUZZ_LIMITS) $(ARGS)
	$(FUZZ) tests/fuzz/fuzz_checkpoint.py $(FUZZ_LIMITS) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-cluster: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev-cluster]'
	touch $@ $(VENV)/.installed-dev $(VENV)/.installed
