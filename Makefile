VENV   := build/venv
PYTHON := PYTHONPATH=tools $(VENV)/bin/python
NATIVE := $(wildcard faas/languages/native/*.c)
BENCH  := $(wildcard tools/manx_tools/bench/*.c)
RIG    := $(wildcard kmod/tests/*.c tests/support/*.c)
KMOD   := $(wildcard kmod/*.[ch] kmod/*/*.[ch] kmod/tests/*/*.[ch])
GUESTS := $(PYTHON) -m pytest tests/guest --numprocesses 2
# Each kernel has a guest of its own.
KERNELS := --dist loadgroup
C_FLAGS := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror
SOURCE := faas/python faas/languages/python faas/dispatch/src/warming accel/python/manxflow tools/manx_tools examples
ACCEL  := $(shell find accel examples -name '*.[ch]' -o -name '*.cpp')
# A make of its own looks for DPDK after setup.sh has run, and compiles side by side.
FLOW    = $(MAKE) --no-print-directory -s -j$$(nproc) -f accel/build.mk VERSION=$(VERSION) C_FLAGS='$(C_FLAGS)'

# `make test` uses the optimised program if that has been built, and otherwise a quicker build.
ifeq ($(MAKECMDGOALS)$(wildcard build/bin/manx),test)
export MANX_PROGRAM := build/quick/manx
endif
MANX_PROGRAM ?= build/bin/manx
PROFILE := $(if $(filter build/quick/manx,$(MANX_PROGRAM)),quick,release)

export PYTHONDONTWRITEBYTECODE := 1
# Where rustup puts cargo, for shells that have not read its profile.
export PATH := $(PATH):$(HOME)/.cargo/bin

.PHONY: all alloc docs extras run demo cluster kmod test test-full test-shards test-kmod test-kmod-debug test-install lint bench bench-guest bench-kmod clean
# The package manager and cargo each take a lock, and the tests measure time.
.NOTPARALLEL:

all:
	@tools/setup.sh build
	cargo build --profile $(PROFILE) --locked
	@install -D build/cargo/$(PROFILE)/manx $(MANX_PROGRAM)
	@$(FLOW) library

# TCMalloc, which `manx alloc` also builds when it first needs it.
alloc:
	@tools/setup.sh build
	@mkdir -p build
	@flock build/alloc.lock $(MAKE) --no-print-directory -s -j$$(nproc) -f runtime/alloc/build.mk

# The reference pages that are generated from the code.
docs: all
	$(MANX_PROGRAM) manual --markdown docs/reference

# What `manx tune` and the neural predictor need.
extras:
	@tools/setup.sh extras

run: all
	@tools/setup.sh run
	@exec env $(PYTHON) -m manx_tools.tour --serve build/node

demo: all
	@tools/setup.sh run
	@$(PYTHON) -m manx_tools.tour

cluster: all
	@tools/setup.sh cluster
	@exec env $(PYTHON) -m manx_tools.cluster build/cluster

kmod:
	$(MAKE) -C kmod $(if $(KDIR),KDIR=$(abspath $(KDIR)))

# Two guests of one kernel share the tests, which halves the time.
test: KERNELS = $(if $(filter --full,$(PYTEST_FLAGS)),--dist loadgroup,--dist load --kernel 6.1)
test: test-tools all alloc lint flow-programs test-kmod
	cargo test --locked --workspace -- $(CARGO_TEST_FLAGS)
	$(PYTHON) -m pytest -m 'not alone' --numprocesses 3 --dist loadfile $(PYTEST_FLAGS)
	$(PYTHON) -m pytest -m alone $(PYTEST_FLAGS)

# Packages download and unpack while the compiler works.
.PHONY: test-tools
test-tools:
	@tools/setup.sh build
	@(for goal in test flow-test guest; do tools/setup.sh $$goal || exit; done) & \
	    cargo build --profile $(PROFILE) --locked; built=$$?; wait $$! && exit $$built

test-kmod: all bench-programs flow-programs
	@tools/setup.sh guest
	$(GUESTS) $(KERNELS) $(PYTEST_FLAGS)

test-kmod-debug: all bench-programs flow-programs
	@tools/setup.sh debug-guest
	$(GUESTS) $(KERNELS) --kernel debug $(PYTEST_FLAGS)

test-full: PYTEST_FLAGS := --full
test-full: CARGO_TEST_FLAGS := --include-ignored
test-full: export PROPTEST_CASES := 5000
test-full: test test-shards test-install

# The function server's end-to-end tests, with four shards in every node.
SERVED := $(addprefix tests/,api clients cluster formats functions isolation operations storage workflows)
test-shards: test-tools all
	$(PYTHON) -m pytest --shards 4 -m 'not alone' --numprocesses 3 --dist loadfile $(SERVED)
	$(PYTHON) -m pytest --shards 4 -m alone $(SERVED)

# This needs root, and installs a small Debian in a temporary folder.
test-install: all
	@tools/setup.sh install-test
	$(PYTHON) -m pytest tests/packaging --full

lint:
	@tools/setup.sh test
	cargo fmt --all --check
	$(PYTHON) -m manx_tools.structure
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(CC) $(C_FLAGS) -fsyntax-only $(NATIVE) $(BENCH) $(RIG) -Iaccel/include examples/rpc/*.c
	clang-format --dry-run -Werror $(NATIVE) faas/include/*.h faas/languages/native/*.h $(BENCH) $(KMOD) $(ACCEL) tests/support/*.c runtime/alloc/*.cpp runtime/alloc/*.h
	$(VENV)/bin/ruff check $(SOURCE) tests
	$(VENV)/bin/ruff format --check $(SOURCE) tests
	$(VENV)/bin/mypy --strict $(SOURCE)
	shellcheck .ci/run accel/*.sh tools/setup.sh tools/manx_tools/guest/init.sh deploy/debian/manx* deploy/dkms/kernel-hook
	for script in faas/dashboard/*.js faas/languages/node/*.js tests/support/clients/*.js tools/manx_tools/bench/*.js; do node --check $$script || exit; done

.PHONY: bench-programs flow-programs
flow-programs:
	@tools/setup.sh flow-test
	@$(FLOW) tests

bench-programs: $(BENCH:tools/manx_tools/bench/%.c=build/bench/%)

build/bench/%: tools/manx_tools/bench/%.c
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) -O2 -pthread -o $@ $< -lm

bench: all alloc bench-programs
	@tools/setup.sh bench
	@$(FLOW) benches
	cargo build --release --locked --workspace --example dispatch_cost
	@$(PYTHON) -m manx_tools.bench $(BENCH_FLAGS)

bench-guest: all
	@tools/setup.sh guest
	@$(PYTHON) -u -m manx_tools.bench.modules $(BENCH_FLAGS)

# This loads the module into the running kernel, so it is for a machine set aside for it.
bench-kmod: all bench-programs kmod
	$(if $(filter 0,$(shell id -u)),,sudo) env PYTHONPATH=tools python3 -B \
	    -m manx_tools.bench.lending build/kmod/host/manx_lend.ko $(BENCH_FLAGS)

clean:
	rm -rf build

include deploy/install.mk
