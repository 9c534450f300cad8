PYTHON ?= python3
BIN := .venv/bin
# The versions that the tests and the measured figures ran on.
TORCH := torch==2.13.0
TRANSFORMERS := transformers==5.27.1

.PHONY: demo test lint format bench docs

demo: .venv/.ready
	$(BIN)/distaff run demo $(ARGS)

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/.ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/.ready
	$(BIN)/python benchmarks/trainer_step.py $(ARGS)

docs: .venv/.ready
	$(BIN)/python docs/reference.py > docs/config.md

# On Linux, PyPI's torch brings gigabytes of CUDA libraries. With no GPU, ask for the CPU build first:
# from wherever pip already looks, then from PyTorch's own index.
.venv/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Distaff needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install -q '$(TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip install -q --retries 1 '$(TORCH)' --index-url https://download.pytorch.org/whl/cpu \
		|| true; \
	fi
	$(BIN)/pip install -q '$(TORCH)' '$(TRANSFORMERS)' -e '.[dev]'
	touch $@
