# `make run` and `make test` each set a fresh machine up first.
PYTHON ?= python3
# PROFILE=dev builds faster and trains slower.
PROFILE ?= release
# TCH=0 leaves out the optional engine `--engine tch`, and its tests.
TCH ?= 1

BIN := .venv/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
PROFILE_FOLDER := $(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
BUILT := $(TARGET)/$(PROFILE_FOLDER)
PROGRAMS := hpurun hpurun-torch
PYTEST := $(BIN)/python -m pytest --numprocesses 2
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
export HPURUN_TEST_TCH := $(TCH)
# tch asks the first Python on the path where libtorch is.
tch_cargo = PATH="$(CURDIR)/$(BIN):$$PATH" LIBTORCH_USE_PYTORCH=1 \
	cargo $(1) --locked --profile $(PROFILE) --package hpurun-tch --features libtorch

.PHONY: run build wheel dist test test-compat test-install test-cluster lint setup

run: build
	$(BIN)/hpurun train --dataset sample

build: .venv/requirements.txt
	cargo build --locked --profile $(PROFILE) --workspace
	install $(addprefix $(BUILT)/,$(PROGRAMS)) $(BIN)/
	rm -f $(BIN)/hpurun-tch
ifneq ($(TCH),0)
	$(call tch_cargo,build) && install $(BUILT)/hpurun-tch $(BIN)/ || \
		echo "note: --engine tch did not build, for the reason above. All else works; TCH=0 skips it." >&2
endif

DIST ?= dist
wheel: setup
	$(BIN)/python -m pip wheel --no-deps --wheel-dir $(DIST) .

# The client alone, for x86-64 Linux with glibc 2.17 or later. zig links it against that old release.
ZIG := .tools/zig
DIST_TARGET := x86_64-unknown-linux-gnu
dist: $(ZIG)/bin/cargo-zigbuild
	PATH="$(CURDIR)/$(ZIG)/bin:$$PATH" \
		cargo zigbuild --locked --profile $(PROFILE) --package hpurun --target $(DIST_TARGET).2.17
	install -D $(TARGET)/$(DIST_TARGET)/$(PROFILE_FOLDER)/hpurun $(DIST)/hpurun
	mkdir -p $(DIST)/completions
	$(DIST)/hpurun completions bash > $(DIST)/completions/hpurun.bash
	$(DIST)/hpurun completions zsh > $(DIST)/completions/_hpurun
	$(DIST)/hpurun completions fish > $(DIST)/completions/hpurun.fish

$(ZIG)/bin/cargo-zigbuild:
	$(PYTHON) -m venv $(ZIG)
	$(ZIG)/bin/python -m pip install ziglang==0.15.2 cargo-zigbuild==0.24.1

test: build .venv/requirements-dev.txt
	cargo test --locked --profile $(PROFILE) --workspace
ifneq ($(TCH),0)
	$(call tch_cargo,test)
endif
	$(PYTEST)

# Other versions than the ones built against, most from conda-forge through micromamba: MPICH, Open MPI 5, and
# for the emulator the PyTorch of the newest Gaudi software on the oldest Python.
COMPAT := .tools/torch-2.10
test-compat: build .venv/requirements-dev.txt $(COMPAT)/ready .tools/openmpi-5/bin/mpirun
	.ci/system-packages mpich
	$(PYTEST) python/tests/compat
	HPURUN_TEST_PYTHON=$(CURDIR)/$(COMPAT)/bin/python $(PYTEST) python/tests/test_emulator.py

.tools/openmpi-5/bin/mpirun:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/openmpi-5 --channel conda-forge openmpi=5.0

$(COMPAT)/ready:
	rm -rf $(COMPAT)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(COMPAT) --channel conda-forge \
		python=3.10 pip 'pytorch=2.10.0=cpu_generic*'
	$(COMPAT)/bin/python -m pip install expecttest==0.3.0
	touch $@

test-install: .venv/requirements-dev.txt .tools/glibc-2.17/conda-meta
	$(BIN)/python -m pytest python/tests/install

.tools/glibc-2.17/conda-meta:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/glibc-2.17 --channel conda-forge sysroot_linux-64=2.17

# Needs root and MPIJOB_SCHEMAS: see docs/development/cluster-tests.md.
test-cluster: build .venv/requirements-dev.txt
	.ci/setup-cluster
	$(BIN)/python -m pytest containers/tests

lint: .venv/requirements-dev.txt
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features hpurun-tch/doc-only -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

setup:
	@.ci/setup "$(PYTHON)"

# The copy marks what is installed.
.venv/%.txt: python/%.txt | setup
	cmp -s $< $@ || $(BIN)/python -m pip install --requirement $<
	cp $< $@

.venv/requirements-dev.txt: | .venv/requirements.txt
