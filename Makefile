PYTHON ?= python3
BIN := .venv/bin
BASE := .venv/.base
READY := .venv/.ready
TEST_PYTHON ?= $(BIN)/python
OUT ?= build/gpu
DEVICE ?= cuda
SCALE ?= $(if $(filter cpu,$(DEVICE)),0.01,1)

.PHONY: demo test quick lint suite exhaustive docs compat gpu bench soak

# torch goes in first and pinned: left to the resolver, pip takes the newest build.
$(BASE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

# Megatron Core and torchtitan, which the tests compare with, go in without the GPU libraries that they ask for.
$(READY): $(BASE)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps megatron-core==0.16.1 torchtitan==0.4.0
	touch $@

demo: $(BASE)
	$(BIN)/shardkeep demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(MAKE) --no-print-directory suite

# The tests that run in one process. One that would start another is skipped at that moment.
quick: $(READY)
	$(TEST_PYTHON) -m pytest --quick --numprocesses 2 --dist worksteal --quiet -rfE

# Thousands of processes import the same code, and torch's idle threads would spin on cores that other tests need.
suite: export PYTHONDONTWRITEBYTECODE :=
suite: export OMP_WAIT_POLICY := PASSIVE
suite: export OPENBLAS_NUM_THREADS := 1
suite:
	$(TEST_PYTHON) -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m 'not clocked'
	$(TEST_PYTHON) -m pytest --numprocesses 2 --dist loadfile -m clocked

docs: $(READY)
	$(BIN)/mkdocs build --strict

compat:
	.ci/compat

# With the Python that it is given, and nothing installed. DEVICE=cpu rehearses it at a small size.
gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) -c 'import sys, torch; torch.$(DEVICE).is_available() or sys.exit("No GPU. DEVICE=cpu rehearses without one.")'
	mkdir -p "$(OUT)"
	status=0; \
	TEST_DEVICE=$(DEVICE) $(PYTHON) -m pytest tests/cuda --timeout 120 > "$(OUT)/tests.txt" 2>&1 || status=1; \
	tail -n 40 "$(OUT)/tests.txt"; \
	$(PYTHON) benchmarks/run.py --suites gpu --device $(DEVICE) --scale $(SCALE) --json "$(OUT)/benchmark.json" \
		> "$(OUT)/benchmark.txt" 2>&1 || status=1; \
	tail -n 60 "$(OUT)/benchmark.txt"; \
	exit $$status

bench: $(READY)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/run.py --chart docs/benchmarks.svg --page docs/benchmarks.md $(BENCH)

exhaustive: $(READY)
	$(TEST_PYTHON) -m pytest --exhaustive --numprocesses 2 --dist worksteal

soak: $(READY)
	PYTHONPATH=tests/support $(BIN)/python tests/support/soak.py
	PYTHONPATH=tests/support $(BIN)/python tests/support/publishing_soak.py 500
