PYTHON ?= $(shell command -v python3.11 || command -v python3.12 || command -v python3.13 || command -v python3)
SEEDS ?= 1000
DEVICE_PYTHON ?= 3.12
UV_VERSION := 0.13.15
UV := .uv/bin/uv
BIN := .venv/bin
CHECK_PLATFORM = @$(or $(PYTHON),python3) -I titan_elastic/config/platforms.py

.PHONY: setup demo test-fast test test-system simulate lint soak bench device-wheels lock

setup: .venv/.installed

$(UV):
	$(CHECK_PLATFORM)
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv==$(UV_VERSION)

# Without bytecode, every start of a replica takes twice as long.
.venv/.installed: requirements.lock pyproject.toml | $(UV)
	$(CHECK_PLATFORM)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip sync --quiet --compile-bytecode --python .venv requirements.lock
	$(UV) pip install --quiet --python .venv --no-deps --editable .
	touch $@

demo: setup
	@$(BIN)/titan-elastic demo

# These mostly use one core each, so two run side by side. Tests with real replicas have the machine to themselves.
SIDE_BY_SIDE = $(MAKE) --no-print-directory --jobs 2 --output-sync --keep-going
pytest-%:
	$(BIN)/pytest tests/$*

test-fast: setup
	$(SIDE_BY_SIDE) pytest-unit pytest-simulation

test: setup
	$(SIDE_BY_SIDE) pytest-unit pytest-contract pytest-simulated_gpu pytest-simulation
	$(BIN)/pytest tests $(addprefix --ignore=tests/,unit contract simulated_gpu simulation)
	WITHOUT_TORCHTITAN=1 $(BIN)/pytest tests/device

test-system: setup
	$(BIN)/pytest -m "(system or slow) and not soak"

simulate: setup
	$(BIN)/python -m tests.simulation --seeds $(SEEDS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: setup
	$(BIN)/pytest -m soak

# It takes hours. `make bench BENCH=--stale` does what is left, and docs/performance.md has the other options.
bench: setup
	$(BIN)/python -m benchmarks $(BENCH)

# For a machine that has a GPU and torch, and no network. docs/gpus.md has the steps.
DOWNLOAD = .uv/bin/pip download --quiet --dest .wheels --only-binary :all: --python-version $(DEVICE_PYTHON) \
	--constraint requirements.lock
device-wheels: | $(UV)
	rm -rf .wheels
	$(DOWNLOAD) --requirement tests/device/requirements.txt
	$(DOWNLOAD) --no-deps torchft-nightly

lock: | $(UV)
	$(UV) pip compile --quiet --all-extras --no-header --no-annotate --python-version 3.11 \
		--constraint requirements-torchft.txt --output-file requirements.lock pyproject.toml
