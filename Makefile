PYTHON ?= python3
# LeRobot needs Python 3.12. uv finds or fetches one, unless this names it.
ORACLE_PYTHON ?= 3.12
# Further arguments for pytest or for a benchmark, such as ARGS='-k resume'.
ARGS ?=

BIN := .venv/bin
ORACLE := .venv-oracle/bin
OLDEST := .venv-oldest/bin
LOCK := requirements-dev.txt
# LIBERO's assets come from the Hub, unless this names a folder or `make libero-assets` has unpacked a copy.
LIBERO_ASSETS ?= $(or $(PACELINE_LIBERO_ASSETS),$(wildcard .venv-libero-assets/*/assets))
# The server's tests use this client. It pins numpy<2 for no need, so it can't be in the lock.
OPENPI := --no-deps openpi-client==0.1.2
# The GPU targets install nothing, so that they also run on a borrowed machine with no network.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
PYTEST := -m pytest -q -n 2 --dist loadfile
BENCHMARKS := $(patsubst benchmarks/%.py,benchmark-%,$(filter-out %/harness.py %/chart.py %/__init__.py,$(wildcard benchmarks/*.py)))

# Without cached bytecode, every process spends seconds compiling torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint lock test-slow test-oracle test-slurm test-hosts test-kills test-full-size \
	test-old-libraries test-libero libero-assets test-install test-gpu test-null-gpu benchmark benchmark-gpu gpu-wheels $(BENCHMARKS)

demo: .venv/installed
	@$(BIN)/paceline demo

test: .venv/installed-dev
	$(BIN)/python $(PYTEST) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Keeps the pins that still fit. ARGS='--upgrade-package torch' moves one.
lock:
	$(BIN)/uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' -o $(LOCK) $(ARGS)

test-slow test-hosts test-kills test-install: test-%: .venv/installed-dev
	$(BIN)/python -m pytest -q -rP --show-capture=stdout -m '$* and not oracle' $(ARGS)

test-slurm: .venv/installed-dev
	$(BIN)/python -m pytest -q -m slurm $(ARGS)

test-oracle: .venv-oracle/installed
	$(ORACLE)/python $(PYTEST) -m 'oracle and not (full_size or slow)' tests/oracle $(ARGS)

test-full-size: .venv-oracle/installed
	$(ORACLE)/python -m pytest -q -m 'full_size or (oracle and slow)' tests/oracle $(ARGS)

test-libero: .venv-libero/installed
	PYTHONPATH=.venv-libero PACELINE_LIBERO_ASSETS=$(LIBERO_ASSETS) $(ORACLE)/python -m pytest -q -m oracle tests/libero $(ARGS)

test-old-libraries: .venv-oldest/installed
	$(OLDEST)/python $(PYTEST) $(ARGS)

test-gpu:
	PYTHONPATH=src:$$PYTHONPATH $(GPU_PYTHON) -m pytest -q -rs -m gpu tests/gpu $(ARGS)

test-null-gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu.null_gpu -m pytest -q -rs -m null_gpu tests/null_gpu $(ARGS)

benchmark-gpu:
	PYTHONPATH=src:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# For a borrowed machine with Python 3.12 and no network. xz packs the wheels' files far tighter than they do.
gpu-wheels: | $(BIN)/python
	rm -rf .whl
	$(BIN)/python -m pip install -q --no-deps --no-compile --only-binary=:all: --ignore-requires-python \
		--python-version 3.12 --implementation cp --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--target .whl/site -r benchmarks/gpu/wheels.txt
	tar -C .whl -c site | xz -2 > .whl/site.tar.xz
	rm -rf .whl/site

benchmark: benchmark-loading benchmark-training

$(BENCHMARKS): benchmark-%: .venv/installed-dev .venv-oracle/installed
	$(BIN)/python -m benchmarks.$* $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml $(LOCK) | $(BIN)/python
	$(BIN)/python -m pip install -q -c $(LOCK) -e '.[dev]'
	$(BIN)/python -m pip install -q $(OPENPI)
	touch $@ .venv/installed

# Paceline sits beside LeRobot here, on the newest libraries that both admit.
.venv-oracle/installed: pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv -q --allow-existing --python $(ORACLE_PYTHON) .venv-oracle
	$(BIN)/uv pip install -q --python $(ORACLE)/python -e '.[tensorboard,trackio]' \
		hypothesis pytest pytest-timeout pytest-xdist \
		'lerobot[training,diffusion,smolvla,pusht,aloha,metaworld,pi,peft,remote]==0.7.1'
	touch $@

# LIBERO needs an older MuJoCo than the rest. So it lies in a folder of its own, which goes first on the path.
.venv-libero/installed: tests/libero/requirements.txt | .venv-oracle/installed
	$(BIN)/uv pip install -q --python $(ORACLE)/python --no-deps --target .venv-libero -r $<
	touch $@

libero-assets: | .venv-oracle/installed
	$(BIN)/uv pip install -q --python $(ORACLE)/python --no-deps --only-binary :all: --require-hashes \
		--target .venv-libero-assets -r tests/libero/assets.txt

benchmark-evaluation: .venv-libero/installed
benchmark-evaluation: export PACELINE_LIBERO_ASSETS = $(LIBERO_ASSETS)

# The lowest version of each library that pyproject.toml admits, and then the tests' tools around those.
.venv-oldest/installed: pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip compile -q pyproject.toml --python $(OLDEST)/python --resolution lowest-direct \
		--only-binary :all: --extra vla --extra peft --extra gym -o .venv-oldest/pins.txt
	$(BIN)/uv pip install -q --python $(OLDEST)/python -c .venv-oldest/pins.txt -e '.[vla,peft,pusht,aloha,metaworld,export,zenoh]' \
		hypothesis pytest pytest-timeout pytest-xdist
	$(BIN)/uv pip install -q --python $(OLDEST)/python $(OPENPI)
	touch $@
