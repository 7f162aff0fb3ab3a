# Every target sets up .venv as it needs. For example:
#
#   make train CONFIG=books_50m ARGS="run.steps=100"
#   make test ARGS="-k checkpoint"
#   make train EXTRAS=cuda

PYTHON ?= python3.12
CONFIG ?= quickstart
ARGS ?=
EXTRAS ?=
COMMIT ?= $(shell git rev-parse HEAD)

# uv installs no bytecode, so unless Python may write it, every process compiles JAX again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
# One stamp for each extra, so that asking for another installs it.
INSTALLED := $(foreach extra,test $(EXTRAS),.venv/installed-$(extra))

.PHONY: install train test test-slow test-share test-all test-memory lint format docs pins
.NOTPARALLEL:

install: $(INSTALLED)

train: install
	$(BIN)/nybble train $(CONFIG) $(ARGS)

test: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not (slow or exhaustive or compile)" $(ARGS)

test-slow: install
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not (exhaustive or compile)" $(ARGS)

# The share of the exhaustive tests that CI runs for a commit.
test-share: install
	$(BIN)/pytest -n 2 --dist worksteal -m "exhaustive and not (long or compile)" --rotate=$(COMMIT) $(ARGS)

# With JAX's CUDA plugin, this compiles kernels too.
test-all: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not sm_100" $(ARGS)
	$(BIN)/pytest -n 2 --dist worksteal -m sm_100 $(ARGS)

# On a GPU. Under JAX's `platform` and `address` allocators, the sanitizer misses a read just beyond an array.
test-memory: install
	XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async XLA_FLAGS=--xla_gpu_enable_command_buffer= \
		compute-sanitizer --error-exitcode 1 --launch-timeout 0 --target-processes application-only --padding 256 \
		--report-api-errors no --kernel-name kns=nybble $(BIN)/python -m pytest -m gpu $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: install
	$(BIN)/python -m nybble.train.config.reference > .venv/config.md
	mv .venv/config.md docs/config.md
	$(BIN)/python benchmarks/performance_page.py

# Move every pin to the newest version that pyproject.toml allows.
pins: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --python $(BIN)/python --extra test --upgrade --quiet --no-annotate \
		--custom-compile-command "make pins" --output-file constraints.txt

$(BIN)/uv:
	@command -v $(PYTHON) > /dev/null || { echo "$(PYTHON) not found: install Python 3.12, or set PYTHON" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt --editable ".[$*]"
	@touch $@
