# Every target sets up what it needs in .venv, from PyPI. It takes python3, git and a C++20 compiler.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Tests run side by side, where a thread that spins takes a core from another test.
test test-latest test-vllm: export OMP_WAIT_POLICY := PASSIVE
test test-latest: export SAMEBITS_CACHE_DIR ?= $(CURDIR)/build/kernels

INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraints constraints.txt
SIDE_BY_SIDE := --numprocesses $(JOBS) --maxprocesses 12 --dist worksteal
# sm_86 has the least shared memory and the fewest instructions. sm_120 has PDL, and another front end in NVRTC.
EMULATE := $(BIN)/pytest $(SIDE_BY_SIDE) -m emulate --emulate-build build/make --emulate
CXX_FILES = $(shell find include src python/binding tests bench examples -name '*.h' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')

.PHONY: demo test test-latest test-vllm nvrtcs lint lint-ruff lint-format lint-types lint-tidy format package configure
.NOTPARALLEL:

demo: .venv/extra-hf package
	$(BIN)/samebits demo

test: .venv/extra-test configure
	$(BIN)/cmake --build build/make
	$(BIN)/ctest --test-dir build/make --parallel $(JOBS) --output-on-failure --no-tests=error
	$(BIN)/pytest $(SIDE_BY_SIDE)
	$(EMULATE) sm_86
	$(EMULATE) sm_120

test-latest: nvrtcs package
	.ci/test-latest $(SIDE_BY_SIDE)

test-vllm: package
	.ci/test-vllm

# In `test-latest` the machine-code tests compile with these: the oldest NVRTC that the package allows, and the newest.
nvrtcs: .venv/tools
	$(INSTALL) --target build/nvrtc/oldest nvidia-cuda-nvrtc
	$(BIN)/uv pip install --python $(BIN)/python --upgrade --target build/nvrtc/newest 'nvidia-cuda-nvrtc<14'

lint: lint-ruff lint-format lint-types lint-tidy

lint-ruff: .venv/extra-lint
	$(BIN)/ruff check

lint-format: .venv/extra-lint
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# The tests' packages supply the types of PyTorch and Transformers.
lint-types: .venv/extra-lint .venv/extra-test
	$(BIN)/mypy

lint-tidy: .venv/extra-lint configure
	$(BIN)/python .ci/tidy.py build/make

format: .venv/extra-lint
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

# An editable install: run it again after a change to C++ or to a kernel.
package: .venv/tools
	$(INSTALL) --editable . --reinstall-package samebits --no-build-isolation --config-setting build-dir=build/make

# The C++ tests join the package's build, so that the library is compiled once.
configure: package
	$(BIN)/cmake build/make -DSAMEBITS_BUILD_TESTS=ON

.venv/tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) cmake nanobind ninja scikit-build-core
	touch $@

.venv/extra-%: pyproject.toml .venv/tools
	$(INSTALL) --requirements pyproject.toml --extra $*
	touch $@
