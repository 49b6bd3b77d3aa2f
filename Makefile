PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-quick test-slow test-compiled test-plain test-xla-gpu test-ray test-simulators test-lerobot test-free-threaded sanitize lint docs package lowest newest platforms examples bench

# This compiles only the modules whose sources have changed.
setup: $(VENV)/.dev
	@$(BIN)/python setup.py --quiet build_ext --inplace

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Dependency groups need pip 25.1. The group brings the build's tools, so that this install and `setup` share one build.
$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group $*
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[all]"
	touch $@

demo: setup
	$(BIN)/python examples/dqn_cartpole.py

examples: setup
	set -e; for example in $(filter-out examples/apex%,$(wildcard examples/*.py)); do echo $$example; $(BIN)/python $$example; done
	scripts/loopback-only $(BIN)/python examples/apex_cartpole.py

# Most of these files' time goes to JAX's compiler. Without them `make test` takes about ten minutes on two cores.
SLOW := $(addprefix tests/,test_examples.py test_migration.py test_recipes.py test_sharding.py released/test_released_orbax.py \
	buffers/test_combinations.py buffers/test_counters.py buffers/test_device_interrupts.py buffers/test_host_interrupts.py \
	buffers/test_episodes_and_periods.py buffers/test_jax_memory.py buffers/test_state_machines.py \
	onpolicy/test_advantage_peers.py checkpoint/test_resume.py \
	checkpoint/test_training_states.py hardening/test_leaks.py hardening/test_races.py hardening/test_soak.py \
	processes/test_programs.py)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(addprefix --ignore=,tests/distributed tests/simulators tests/lerobot tests/compiled $(SLOW))

# About a minute on two cores. JAX compiles for each new shape, so it gets only the files named after -k.
QUICK := $(foreach name,agents bad_input chunks episodes_and_periods frame_stacks future_ids hindsight items priorities \
	recent same_interface steps unread updates_and_counts windows,tests/buffers/test_$(name).py) \
	$(addprefix tests/,checkpoint/test_incremental.py checkpoint/test_version_2.py datasets/test_formats.py \
	integrations/test_gymnasium.py onpolicy/test_minibatches.py onpolicy/test_rollout.py test_mixture.py)

test-quick: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK) \
		-k "not every_small_case and (not jax or test_steps.py or test_version_2.py)"

test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(SLOW)

test-compiled: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/compiled

# Results must not depend on a trick for speed. See plain_if_asked in tests/conftest.py.
test-plain: setup
	REPLAYBANK_TEST_PLAIN=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -k "jax or torch" \
		$(addprefix tests/buffers/test_,state_machines.py steps.py priorities.py updates_and_counts.py jax_shortcuts.py)

# JAX's CUDA plugin and ptxas are enough to compile for a GPU. The rest of CUDA would be gigabytes.
XLA_GPU := $(CURDIR)/build/xla-gpu

$(XLA_GPU): $(VENV)/.dev
	rm -rf $@
	jax=$$($(BIN)/python -c "import jaxlib; print(jaxlib.__version__)") && $(BIN)/python -m pip install --quiet --no-deps \
		--target $@ jax-cuda13-plugin==$$jax jax-cuda13-pjrt==$$jax "nvidia-cuda-nvcc==13.*" "nvidia-nvvm==13.*"

test-xla-gpu: setup $(XLA_GPU)
	REPLAYBANK_TEST_H100=1 JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 PYTHONPATH="$(XLA_GPU)" \
		XLA_FLAGS=--xla_gpu_cuda_data_dir="$(XLA_GPU)/nvidia/cu13" \
		$(BIN)/pytest --numprocesses 2 --dist worksteal tests/buffers/test_jax_launches.py tests/buffers/test_jax_memory.py

test-ray: setup
	scripts/loopback-only $(BIN)/pytest tests/distributed

test-simulators: setup
	$(BIN)/python scripts/check_simulators.py $(ARGS)

test-lerobot: $(VENV)/.dev
	$(BIN)/python scripts/check_lerobot.py $(ARGS)

test-free-threaded: $(VENV)/.dev
	$(BIN)/python scripts/check_free_threaded.py $(ARGS)

sanitize: $(VENV)/.dev
	$(BIN)/python scripts/check_sanitizers.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python scripts/check_import_rings.py

docs: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

package: setup
	$(BIN)/python scripts/check_package.py $(ARGS)

lowest: setup
	$(BIN)/python scripts/check_lowest.py $(ARGS)

newest: $(VENV)/.dev
	$(BIN)/python scripts/check_newest.py $(ARGS)

platforms: setup
	$(BIN)/python scripts/check_platforms.py $(ARGS)

bench: setup $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)
