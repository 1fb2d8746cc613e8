VENV   := build/venv
PYTHON := PYTHONPATH=tools $(VENV)/bin/python
NATIVE := $(wildcard faas/native/*.c)
SOURCE := faas/python tools/manx_tools examples

export PYTHONDONTWRITEBYTECODE := 1
# Where rustup puts cargo, for shells that have not read its profile.
export PATH := $(PATH):$(HOME)/.cargo/bin

.PHONY: all run demo test test-full lint bench clean
# The package manager and cargo each take a lock, and the tests measure time.
.NOTPARALLEL:

all:
	@tools/setup.sh build
	cargo build --release --locked
	@install -D build/cargo/release/manx build/bin/manx

run: all
	@tools/setup.sh run
	@exec env $(PYTHON) -m manx_tools.tour --serve build/node

demo: all
	@tools/setup.sh run
	@$(PYTHON) -m manx_tools.tour

test: all lint
	cargo test --locked --workspace
	$(PYTHON) -m pytest $(PYTEST_FLAGS)

test-full: PYTEST_FLAGS := --full
test-full: export PROPTEST_CASES := 5000
test-full: test

lint:
	@tools/setup.sh test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -fsyntax-only $(NATIVE)
	clang-format --dry-run -Werror $(NATIVE) faas/native/*.h
	$(VENV)/bin/ruff check $(SOURCE) tests
	$(VENV)/bin/ruff format --check $(SOURCE) tests
	$(VENV)/bin/mypy --strict $(SOURCE)
	shellcheck .ci/run tools/setup.sh
	node --check tests/client/drive.js

bench: all
	@tools/setup.sh bench
	@$(PYTHON) -m manx_tools.bench $(BENCH_FLAGS)

clean:
	rm -rf build
