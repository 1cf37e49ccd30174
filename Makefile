# `make run`, `make check` and `make test` each set a fresh machine up first.
PYTHON ?= python3
TARGET := $(or $(CARGO_TARGET_DIR),target)
# PROFILE=dev builds in under half the time. These goals default to it; `run` only until there is an optimised build.
QUICK_GOALS := check test-cluster $(if $(wildcard $(TARGET)/release/hpurun),,run)
export PROFILE ?= $(if $(filter-out $(QUICK_GOALS),$(or $(MAKECMDGOALS),run)),release,dev)
# TCH=0 leaves out the optional engine `--engine tch`, and its tests.
TCH ?= 1

BIN := .venv/bin
PROFILE_FOLDER := $(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
BUILT := $(TARGET)/$(PROFILE_FOLDER)
PROGRAMS := hpurun hpurun-torch
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
export HPURUN_TEST_TCH := $(TCH)
# tch asks the first Python on the path where libtorch is.
tch_cargo = PATH="$(CURDIR)/$(BIN):$$PATH" LIBTORCH_USE_PYTORCH=1 \
	cargo $(1) --locked --profile $(PROFILE) --package hpurun-tch --features libtorch

.PHONY: run build programs compile wheel dist check test test-compat test-frameworks test-dist test-install test-slurm test-cluster tools lint setup

run: programs
	$(BIN)/hpurun train --dataset sample

# The compiler needs nothing of PyTorch, so it works while that downloads.
programs: setup
	@$(MAKE) --no-print-directory --jobs --old-file=setup .venv/requirements.txt compile

compile: setup
	cargo build --locked --profile $(PROFILE) $(addprefix --package ,$(PROGRAMS))
	@# An engine from other sources may not understand this client.
	@cmp -s $(BUILT)/hpurun-torch $(BIN)/hpurun-torch || rm -f $(BIN)/hpurun-tch
	install $(addprefix $(BUILT)/,$(PROGRAMS)) $(BIN)/

build: programs
	rm -f $(BIN)/hpurun-tch
ifneq ($(TCH),0)
	$(call tch_cargo,build) && install $(BUILT)/hpurun-tch $(BIN)/ || \
		echo "note: --engine tch did not build, for the reason above. All else works; TCH=0 skips it." >&2
endif

DIST ?= dist
wheel: setup
	$(BIN)/python -m pip wheel --no-deps --wheel-dir $(DIST) .

# The client alone, for x86-64 Linux with glibc 2.17 or later. zig links it against that old release.
# Only the C code and the last link depend on glibc, so only they go through zig.
ZIG := .tools/zig
OLD_CC := $(CURDIR)/$(ZIG)/bin/old-glibc-cc
dist: $(ZIG)/bin/old-glibc-cc
	PATH="$(CURDIR)/$(ZIG)/bin:$$PATH" CC="$(OLD_CC)" cargo rustc --locked --profile $(PROFILE) \
		--target-dir $(TARGET)/dist --package hpurun --bin hpurun -- -C linker="$(OLD_CC)"
	install -D $(TARGET)/dist/$(PROFILE_FOLDER)/hpurun $(DIST)/hpurun
	.ci/client-wheel $(ZIG)/bin/python $(DIST)
	cd $(DIST) && sha256sum hpurun hpurun_client-*.whl > SHA256SUMS
	mkdir -p $(DIST)/completions
	$(DIST)/hpurun completions bash > $(DIST)/completions/hpurun.bash
	$(DIST)/hpurun completions zsh > $(DIST)/completions/_hpurun
	$(DIST)/hpurun completions fish > $(DIST)/completions/hpurun.fish

$(ZIG)/bin/old-glibc-cc: Makefile
	$(PYTHON) -m venv $(ZIG)
	$(ZIG)/bin/python -m pip install ziglang==0.15.2 cargo-zigbuild==0.24.1 wheel==0.45.1
	printf '#!/bin/sh\nexec cargo-zigbuild zig cc -- -target x86_64-linux-gnu.2.17 -fno-sanitize=all "$$@"\n' > $@.new
	chmod +x $@.new && mv $@.new $@

# For the edit loop: lint, the Rust tests, and the Python tests that are done in moments.
QUICK_TESTS := $(addprefix python/tests/test_,manual.py port.py)
check: programs lint
	cargo test --locked --profile $(PROFILE) --workspace
	$(PYTEST) $(QUICK_TESTS)

test: build .venv/requirements-dev.txt
	cargo test --locked --profile $(PROFILE) --workspace
ifneq ($(TCH),0)
	$(call tch_cargo,test)
endif
	$(PYTEST)

# Other versions than the ones built against, most from conda-forge through micromamba: MPICH, Open MPI 5, and
# for the emulator the PyTorch of the newest Gaudi software on the oldest Python.
COMPAT := .tools/torch-2.10
test-compat: programs .venv/requirements-dev.txt $(COMPAT)/ready .tools/openmpi-5/bin/mpirun
	.ci/system-packages mpich
	$(PYTEST) python/tests/compat
	HPURUN_TEST_PYTHON=$(CURDIR)/$(COMPAT)/bin/python $(PYTEST) python/tests/test_emulator.py python/tests/test_fit.py

.tools/openmpi-5/bin/mpirun:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/openmpi-5 --channel conda-forge openmpi=5.0

$(COMPAT)/ready:
	rm -rf $(COMPAT)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(COMPAT) --channel conda-forge \
		python=3.10 pip 'pytorch=2.10.0=cpu_generic*'
	$(COMPAT)/bin/python -m pip install expecttest==0.3.0 safetensors==0.8.0
	touch $@

# The frameworks' releases for Gaudi software 1.21, and their newest. Both environments use .venv's PyTorch.
FRAMEWORKS := .tools/frameworks/requirements.txt .tools/frameworks-newest/requirements.txt
test-frameworks: programs .venv/requirements-dev.txt $(FRAMEWORKS)
	$(PYTEST) python/tests/frameworks

.tools/%/requirements.txt: python/requirements-%.txt | .venv/requirements-dev.txt
	$(BIN)/python -m venv --clear $(@D)
	echo $(CURDIR)/.venv/lib/python3*/site-packages > $$(echo $(@D)/lib/python3*/site-packages)/shared.pth
	$(@D)/bin/python -m pip install --quiet --constraint python/requirements.txt --requirement $<
	cp $< $@

# An unoptimised `make dist`, for the install tests and the cluster tests.
test-dist:
	[ -d $(TARGET)/dist ] || .ci/share-build $(TARGET)/dist
	$(MAKE) dist PROFILE=dev DIST=.tools/dist

test-install: .venv/requirements-dev.txt .tools/glibc-2.17/conda-meta .tools/actionlint/conda-meta test-dist
	.tools/actionlint/bin/actionlint -shellcheck=.tools/actionlint/bin/shellcheck .github/workflows/*.yml
	$(BIN)/python -m pytest python/tests/install

.tools/actionlint/conda-meta:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/actionlint --channel conda-forge actionlint shellcheck

.tools/glibc-2.17/conda-meta:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/glibc-2.17 --channel conda-forge sysroot_linux-64=2.17

# Needs root, for a network of its own.
SLURM_PACKAGES := slurmctld slurmd slurm-client munge iproute2
test-slurm: programs .venv/requirements-dev.txt
	.ci/system-packages $(SLURM_PACKAGES)
	$(BIN)/python -m pytest python/tests/slurm

# Needs root and MPIJOB_SCHEMAS: see docs/development/cluster-tests.md.
test-cluster: programs .venv/requirements-dev.txt test-dist
	.ci/setup-cluster
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup containers/tests

# All that the tests beyond `make test` fetch or build without hpurun, so that .ci/run can do it during the build.
tools: $(COMPAT)/ready .tools/openmpi-5/bin/mpirun .tools/glibc-2.17/conda-meta .tools/actionlint/conda-meta $(ZIG)/bin/old-glibc-cc
	.ci/system-packages $(SLURM_PACKAGES)
	.ci/setup-cluster
	$(PYTHON) containers/tests/images.py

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
	cmp -s $< $@ || .ci/python-packages --requirement $<
	cp $< $@

.venv/requirements-dev.txt: | .venv/requirements.txt
