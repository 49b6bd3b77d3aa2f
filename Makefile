PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

CORE_SOURCES := setup.py $(shell find src -name "*.pyx" -o -name "*.pxd")

.PHONY: setup demo test test-compiled test-ray test-simulators bounds lint docs package lowest examples bench

setup: $(VENV)/.core

$(VENV)/.core: $(CORE_SOURCES) | $(VENV)/.dev
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Dependency groups need pip 25.1.
$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group $* --editable ".[all]"
	touch $@

demo: setup
	$(BIN)/python examples/dqn_cartpole.py

examples: setup
	set -e; for example in $(filter-out examples/apex%,$(wildcard examples/*.py)); do echo $$example; $(BIN)/python $$example; done
	scripts/loopback-only $(BIN)/python examples/apex_cartpole.py

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --ignore tests/distributed --ignore tests/simulators --ignore tests/compiled

test-compiled: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/compiled

test-ray: setup
	scripts/loopback-only $(BIN)/pytest tests/distributed

test-simulators: setup
	$(BIN)/python scripts/check_simulators.py $(ARGS)

# The host's tests with every access of a kernel checked. Checked kernels are not cached, so this is one
# process, without the tests that start others.
bounds: setup
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest tests/hardening tests/buffers tests/onpolicy tests/checkpoint \
		tests/test_memory_maps.py tests/test_mixture.py \
		-k "not (jax or orbax or runtimes or each_runtime or _peers or _imports or _limits.py or _soak \
		or _atomic or _process or forged_checkpoints)"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

package: setup
	$(BIN)/python scripts/check_package.py $(ARGS)

lowest: setup
	$(BIN)/python scripts/check_lowest.py $(ARGS)

bench: setup $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)
