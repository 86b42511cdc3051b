# All but gpu-check set up and use a local environment.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=
REPORT ?= reports/gpu-check

SHELL := bash
.SHELLFLAGS := -o pipefail -c
BIN := $(abspath $(VENV))/bin
LOCAL := PATH="$(BIN):$$PATH"
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o '^GPU')
# Workers share the cores, where OpenMP's spinning threads would slow each other down.
PYTEST := $(LOCAL) OMP_NUM_THREADS=1 pytest -q -n auto --maxprocesses 4 --dist worksteal
# sed cuts each compiler command down to its source's name.
BUILD := python setup.py -q build_ext --inplace | sed -uE 's|^(\[[0-9/]+\]) .* -c [^ ]*/(csrc/[^ ]+) .*|\1 \2|'
CXX_FILES = $(shell find csrc tests tools benchmarks examples -type f | grep -E '\.(h|cpp|cuh|cu)$$')

.PHONY: help bench refit test test-slow lint format gpu-check build wheel clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

bench: $(VENV)/.bench $(if $(filter steps,$(ARGS)),$(VENV)/.models) ## Time the core layers beside PyTorch; ARGS=--help for more
	@$(LOCAL) $(if $(HAS_GPU),,CUDA_HOME=none) $(BUILD)
	@$(LOCAL) python -m benchmarks $(ARGS)

refit: $(VENV)/.bench ## Fit the CUDA planner's cost model to this GPU, or to the file TIMES
ifndef TIMES
	$(MAKE) bench ARGS="plans --all --seconds 0.001 --minutes 8 --json reports/plans.json"
endif
	@$(LOCAL) python -m benchmarks.refit "$(or $(TIMES),reports/plans.json)" $(ARGS)

test: build ## Run the everyday tests; ARGS go to pytest
	$(PYTEST) $(ARGS)

test-slow: build ## Run the rest: sanitizers, installs, huge tensors, 20,000 random calls
	$(PYTEST) -m "slow or ci" $(ARGS)

lint: $(VENV)/.dev ## Run ruff, mypy, clang-format and clang-tidy
	$(LOCAL) ruff check .
	$(LOCAL) ruff format --check .
	$(LOCAL) mypy
	@$(LOCAL) clang-format --dry-run --Werror $(CXX_FILES)
	@$(LOCAL) python .ci/tidy.py $(CXX_FILES)

format: $(VENV)/.dev ## Format Python and C++ in place
	$(LOCAL) ruff check --select I --fix .
	$(LOCAL) ruff format .
	@$(LOCAL) clang-format -i $(CXX_FILES)

gpu-check: ## Build, test and time on a GPU, offline, with PYTHON's own torch; ARGS=--help for its parts
	$(PYTHON) -m benchmarks.gpu_check --report "$(REPORT)" $(ARGS)

# Without a GPU, sm_90 is the machine code that the tests read.
build: $(VENV)/.dev ## Build the extension modules in place
	@$(LOCAL) $(if $(HAS_GPU),,TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST:-9.0}") $(BUILD)

wheel: $(VENV)/.wheel ## Build the sdist and a manylinux wheel into dist/; ARGS names other Pythons
	$(LOCAL) python -m tools.wheel $(ARGS)

clean: ## Remove what the builds made, but not the environment
	rm -rf build dist *.egg-info dwconv3d/*.so

$(VENV)/.pip:
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install -q "pip>=25.1"
	touch $@

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.bench $(VENV)/.models $(VENV)/.wheel $(VENV)/.dev: $(VENV)/.%: $(VENV)/.pip pyproject.toml
	"$(BIN)/python" -m pip install --group $*
	touch $@
