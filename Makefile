# Every target but gpu-check sets up .venv first. `make PYTHON=/path/to/python ...` picks the Python that it is made from.
RUN := .venv/bin/python -m
# Each worker starts up to eight ranks of its own, so more than two gain little.
TEST := OMP_NUM_THREADS=1 $(RUN) pytest -n 2 --dist loadfile
CANDIDATES := python3 python python3.11 python3.12 python3.13 python3.14 .venv/bin/python

.PHONY: help demo demo-rlhf test test-all lint bench gpu-check

help:
	@echo "make demo      train a tokenizer and a small Llama on Python's own text; DEMO=\"--train-iters 10\" shortens it"
	@echo "make demo-rlhf run SFT, reward training and PPO on a small model"
	@echo "make test      run the tests that need no network"
	@echo "make test-all  run every test that this machine can"
	@echo "make lint      check style, types and imports"
	@echo "make bench     measure megalm beside its peers; BENCH=\"loss masks\" picks some"
	@echo "make gpu-check check the GPU path, with whichever Python has torch; CHECK=\"mfu tests\" picks parts"

demo: .venv/installed-dev
	$(RUN) megalm demo $(DEMO)

demo-rlhf: .venv/installed-dev
	$(RUN) megalm demo-rlhf

test: .venv/installed-dev
	$(TEST) -m "not shared and not hub and not peers and not gpu and not slurm and not slow"

test-all: .venv/installed-peers
	$(TEST)

lint: .venv/installed-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/lint-imports

bench: .venv/installed-peers
	$(RUN) benchmarks $(BENCH)

# Installs nothing: a GPU machine often has its own torch and no way to get another.
gpu-check:
	@set -- $(if $(PYTHON),"$(PYTHON)",.venv/bin/python $(CANDIDATES)); \
	for python; do \
		if "$$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))' 2>/dev/null; then \
			PYTHONPATH=kernels$${PYTHONPATH:+:$$PYTHONPATH} exec "$$python" -m benchmarks.gpu_check $(CHECK); \
		fi; \
	done; \
	echo "error: found no Python with torch among: $$*. Name one: make PYTHON=/path/to/python gpu-check" >&2; \
	exit 2

.venv/installed-peers: .venv/installed-dev

.venv/installed-dev .venv/installed-peers: .venv/installed-%: pyproject.toml setup.py constraints.txt
	@set -- $(if $(PYTHON),"$(PYTHON)",$(CANDIDATES)); \
	for python; do \
		if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
			exec "$$python" tools/setup_venv.py $* "$$@"; \
		fi; \
	done; \
	echo "error: found no Python 3.11 or later among: $$*. Install one, or name it: make PYTHON=/path/to/python" >&2; \
	exit 2
	@touch $@
