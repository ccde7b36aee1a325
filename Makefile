# Every target sets up .venv first. `make PYTHON=/path/to/python ...` picks the Python that it is made from.
RUN := .venv/bin/python -m
CANDIDATES := python3 python python3.11 python3.12 python3.13 python3.14 .venv/bin/python

.PHONY: help demo test test-all lint bench

help:
	@echo "make demo      train a tokenizer and a small Llama on the text that ships with Python"
	@echo "make test      run the tests that need no network"
	@echo "make test-all  run every test that this machine can"
	@echo "make lint      check style, types and imports"
	@echo "make bench     measure megalm beside its peers"

demo: .venv/installed-dev
	$(RUN) megalm demo

test: .venv/installed-dev
	$(RUN) pytest -m "not shared and not hub and not peers and not gpu and not slow"

test-all: .venv/installed-peers
	$(RUN) pytest

lint: .venv/installed-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/lint-imports

bench: .venv/installed-peers
	$(RUN) benchmarks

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
