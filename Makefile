PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PROJECTS := $(wildcard */pyproject.toml plugins/*/pyproject.toml)
PARTS := $(PROJECTS:%/pyproject.toml=./%)

.PHONY: setup demo test test-install lint format bench dist

setup: $(READY)

demo: $(READY)
	$(BIN)/dtorch generate HuggingFaceTB/SmolLM2-135M-Instruct --mesh tp=2 --prompt "Why is the sky blue?"

test: $(READY)
	$(BIN)/pytest $(ARGS)

test-install: $(READY)
	$(BIN)/python scripts/check_install.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: $(READY)
	$(BIN)/python benchmarks/decode.py $(ARGS)

dist: $(READY)
	for project in . $(PARTS); do DTORCH_RELEASE=1 $(BIN)/python -m build --outdir dist $$project || exit; done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("DTorch needs Python 3.11 or later: run make PYTHON=/path/to/python")'
	$(PYTHON) -m venv $(VENV)

# One pip call for all the parts: given a pack alone, pip would look for the core on the index.
$(READY): pyproject.toml $(PROJECTS) constraints.txt requirements-dev.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt -r requirements-dev.txt $(addprefix -e ,$(PARTS))
	touch $@
