PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PROJECTS := $(wildcard */pyproject.toml plugins/*/pyproject.toml)
PARTS := $(PROJECTS:%/pyproject.toml=./%)
DEVICE ?= cuda
# A GPU machine may have no network, so test-cuda takes the Python that is there and creates no environment.
CUDA_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
STANDIN_VENV ?= build/cuda-standin/venv
ON_STANDIN = $(STANDIN_VENV)/bin/python tests/cuda_standin/run.py
NATIVE_SOURCES = $(shell find benchmarks tests/cuda_standin $(PARTS) -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
# llama-cpp-python builds llama.cpp when it is installed: for this CPU, and only the library.
LLAMA_BUILD := -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_EXAMPLES=OFF

.PHONY: setup demo test test-reference test-native test-cluster test-deep test-mutants test-programs test-user-programs test-models test-tools test-serve test-install cuda-bundle test-cuda cuda-report test-cuda-standin test-cuda-standin-slice test-bundle lint format docs conformance bench dist

setup: $(READY)

demo: $(VENV)/.parts
	$(BIN)/dtorch generate HuggingFaceTB/SmolLM2-135M-Instruct --mesh tp=2 --prompt "Why is the sky blue?"

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The core's Python runner, which `make test` reaches only where a test asks for it.
test-reference: $(READY)
	DTORCH_DISABLE_PLUGINS=native $(BIN)/pytest -n 2 --dist loadfile $(ARGS) \
		tests/standard/test_tensor_op_db.py tests/semantics/test_programs.py tests/testing/test_executor_contract.py

# Python is not built with the sanitizer, so its runtime is preloaded, with the C++ library that it hooks.
test-native: $(READY)
	DTORCH_TEST_EXAMPLES=200 $(BIN)/pytest tests/native $(ARGS)
	DTORCH_TEST_EXAMPLES=100 DTORCH_NATIVE_FLAGS="-fsanitize=address -g1" ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest tests/native -k "not test_each_instruction_set" --capture sys --ignore tests/native/test_build.py --ignore tests/native/test_kernels_neon.py $(ARGS)

test-deep: $(READY)
	$(BIN)/dtorch check --examples 1000 --jobs 2 $(ARGS)

test-mutants: $(READY)
	$(BIN)/python tests/mutants.py $(ARGS)

test-programs: $(READY)
	$(BIN)/python tests/random_programs.py $(ARGS)

test-user-programs: $(READY)
	PYTHONPATH=tests $(BIN)/python -m models.user_programs $(ARGS)

test-models: $(READY)
	DTORCH_TEST_MODELS=all $(BIN)/pytest tests/models/test_architectures.py tests/models/test_pretrained_models.py tests/models/engine $(ARGS)
	DTORCH_TEST_MODELS=all $(BIN)/pytest -s tests/models/checkpoint/test_loading_memory.py
	DTORCH_TEST_MODELS=all $(BIN)/pytest tests/models/expert_parallel tests/models/commands/test_plan_training.py
	PYTHONPATH=tests $(BIN)/python -m models.architectures

test-tools: $(READY)
	DTORCH_TEST_MODELS=all $(BIN)/pytest tests/models/tools tests/models/weights/test_meta_device.py $(ARGS)

test-serve: $(READY)
	PYTHONPATH=tests $(BIN)/python -m serve.soak $(ARGS)

test-cluster: $(READY)
	$(BIN)/pytest -s --timeout 3600 tests/cluster/sweeps.py $(ARGS)

cuda-bundle: $(READY)
	$(BIN)/python scripts/cuda_bundle.py build

test-cuda:
	$(CUDA_PYTHON) scripts/cuda_bundle.py test --device $(DEVICE) $(ARGS)

cuda-report:
	$(CUDA_PYTHON) scripts/cuda_bundle.py test --benchmarks $(ARGS)

test-cuda-standin: $(STANDIN_VENV)/.ready
	status=0; for gpus in 1 4; do \
		$(ON_STANDIN) $$gpus scripts/cuda_checks.py --seconds 3600 --examples 10 --output build/cuda-standin/on-$$gpus $(ARGS) || status=1; \
	done; exit $$status

test-cuda-standin-slice: $(STANDIN_VENV)/.ready
	$(ON_STANDIN) 4 scripts/cuda_checks.py --seconds 900 --examples 10 --output build/cuda-standin/slice \
		--tests $(addprefix tests/cuda/test_,attention.py devices.py llama.py) \
		--operators $(addprefix standard::,attention attention_backward fused_attention linear norm) $(ARGS)

test-bundle: cuda-bundle
	$(BIN)/python scripts/cuda_bundle.py rehearse --examples 5

test-install: $(READY)
	$(BIN)/python scripts/check_install.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

# The variable hides the theme's notice of its own support dates, which says nothing of these pages.
docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

conformance: $(READY)
	$(BIN)/python benchmarks/conformance $(ARGS)

ifeq ($(origin DEVICE) $(DEVICE),command line cuda)
bench:
	$(CUDA_PYTHON) scripts/cuda_bundle.py bench $(ARGS)
else
bench: $(READY)
	for peer in $$(grep -v '^#' benchmarks/requirements.txt); do \
		CMAKE_ARGS="$(LLAMA_BUILD)" $(BIN)/python -m pip install --quiet -c constraints.txt $$peer || echo "Going on without $$peer."; \
	done
	$(BIN)/python benchmarks/table.py $(ARGS)
endif

dist: $(READY)
	for project in . $(PARTS); do DTORCH_RELEASE=1 $(BIN)/python -m build --outdir dist $$project || exit; done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("DTorch needs Python 3.11 or later: run make PYTHON=/path/to/python")'
	$(PYTHON) -m venv $(VENV)

# One pip call for all the parts: given a pack alone, pip would look for the core on the index.
$(READY): pyproject.toml $(PROJECTS) constraints.txt requirements-dev.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt -r requirements-dev.txt $(addprefix -e ,$(PARTS))
	touch $@

# The demo needs no development tools. transformers would import one of them, torchao, which warns at length.
$(VENV)/.parts: $(PROJECTS) constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt $(addprefix -e ,$(PARTS))
	touch $@

$(STANDIN_VENV)/.ready: $(PROJECTS) tests/cuda_standin/requirements.txt
	$(PYTHON) -m venv $(STANDIN_VENV)
	$(STANDIN_VENV)/bin/python -m pip install --quiet --no-compile -r tests/cuda_standin/requirements.txt $(addprefix -e ,$(PARTS))
	touch $@
