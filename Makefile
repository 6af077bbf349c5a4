# Each target sets up what it needs: the virtual environment, dependencies and the release build.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HARNESSES := $(VENV)/harnesses
NATIVE := python/kvgrove/_native.abi3.so
RUST_SOURCES := Cargo.toml $(shell find rust -name Cargo.toml -o -path '*/src/*.rs')
PRINT_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

export PATH := $(PATH):$(HOME)/.cargo/bin
export PYO3_PYTHON := $(abspath $(BIN)/python)

.PHONY: run build test test-rust test-python test-slow test-emulator test-models test-ranks test-harnesses test-gpu soak sanitize docs lint bench bench-quick bench-gpu gpu-report rust

run: build
	$(BIN)/kvgrove generate --max-tokens 64 --system "$$(cat examples/system_prompt.txt)" \
		"What is the largest animal in the sea?" "How do bees make honey?" \
		"What is a fossil?" "Why does the Moon shine?"

build: $(NATIVE)

test: test-rust test-python

test-rust: rust
	cargo test -p kvgrove-core -p kvgrove-kernels
	RUSTFLAGS="--cfg loom" cargo test -p kvgrove-core --test loom --target-dir target/loom

# Threads that spin while they wait would take the cores from the other process.
test-python: build
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Mostly the cases that start several servers or ranks.
test-slow: build
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m slow

# Every causal language model type of transformers: passed is equal to stock, and xfailed is refused.
test-models: build
	$(BIN)/pytest -rsx tests/models/every_type.py tests/models/every_family.py tests/models/every_format.py \
		tests/models/every_indexer.py tests/models/every_footprint.py tests/images/pretrained.py tests/adapters/every_kind.py

# Two and four ranks, every tiny family, and ranks that hang or are killed.
test-ranks: build
	$(BIN)/pytest tests/parallel/every_case.py
	KVGROVE_LONG_TESTS=1 $(BIN)/pytest tests/disaggregation/test_ranks.py

# lm-eval and guidellm against a real server, with a downloaded model.
test-harnesses: build $(HARNESSES)/installed
	HARNESSES=$(abspath $(HARNESSES)) $(BIN)/pytest -s tests/serve/harnesses.py

# The CUDA tests, with every program on every architecture and every planted fault. No GPU needed.
test-emulator: build
	KVGROVE_LONG_TESTS=1 $(BIN)/pytest --numprocesses 2 tests/cuda

# Needs a GPU, pytest and the extension from `make build` on any Linux machine; no Rust or network.
test-gpu:
	@test -f $(NATIVE) || { echo "$(NATIVE) is missing: run 'make build', or copy it here." >&2; exit 1; }
	PYTHONPATH=python $(if $(wildcard $(BIN)/pytest),$(BIN)/python,$(PYTHON)) -m pytest -p no:asyncio \
		--device cuda -m "not toolchain and not weights" \
		$(addprefix tests/,kernels cuda cache models decoding engine beams retention tiers layers \
			resources adapters speculation matrix sparse)

soak: build
	$(BIN)/python -m tests.simulation $(if $(SEED),--seed $(SEED),--minutes $(or $(MINUTES),10))

sanitize: build
	tests/kernels/sanitize $(PYO3_PYTHON)

docs: build
	$(BIN)/mkdocs build

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cargo fmt --check
	cargo clippy --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --no-deps -p kvgrove-core -p kvgrove-kernels

bench: build
	@$(BIN)/python -m benches $(if $(QUICK),--quick) $(PARTS) $(if $(TRACE),--trace "$(TRACE)") $(if $(CHART),--chart "$(CHART)")

bench-quick: QUICK = 1
bench-quick: bench

# Writes gpu-report.md in under 9 minutes. It needs a GPU, and an installed kvgrove[cuda] or the
# extension from `make build`; no Rust or network. DEVICE=cpu rehearses it at a tiny size.
gpu-report:
	@$(if $(wildcard $(NATIVE)),PYTHONPATH=python) $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) \
		-m benches.gpu $(STAGES) $(if $(DEVICE),--device $(DEVICE)) $(if $(REPORT),--output "$(REPORT)")

bench-gpu: STAGES = machine decode attention transfers beams generation
bench-gpu: gpu-report

rust:
	@command -v cargo >/dev/null || { \
		echo "kvgrove needs Rust 1.89 or later to build. Install it from https://rustup.rs, then run make again." >&2; \
		exit 1; }

$(VENV)/installed: pyproject.toml | rust
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvgrove needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --group dev
	touch $@

# They get an environment of their own, which sees the main one and so needs no second torch.
$(HARNESSES)/installed: $(VENV)/installed
	$(BIN)/python -m venv $(HARNESSES)
	$(BIN)/python -c '$(PRINT_PACKAGES)' > "$$($(HARNESSES)/bin/python -c '$(PRINT_PACKAGES)')/main.pth"
	$(HARNESSES)/bin/pip install --quiet "lm-eval[api]>=0.4.13,<0.5" "guidellm>=0.8.1,<0.9"
	touch $@

$(NATIVE): $(VENV)/installed $(RUST_SOURCES) | rust
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release $(if $(filter Linux,$(shell uname)),--extras cuda)
	touch $@
