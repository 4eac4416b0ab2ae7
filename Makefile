PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
C_FILES := src/abreast/comm/backends/exchange.c src/abreast/model/norm_kernels.c
LAUNCHERS := iproute2 mpich munge openmpi-bin slurm-wlm

.PHONY: demo docs test test-cluster test-gpu test-peers lint bench launchers

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

test-cluster: $(VENV)/.test launchers
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal tests/hosts $(ARGS)

test-gpu: $(VENV)/.test $(VENV)/.bench
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	$(BIN)/python -m pytest -m gpu $(ARGS)
	$(BIN)/python -m benchmarks gpu

test-peers:
	bash tests/peers/run $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/python docs/make_api.py
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

launchers:
	@bash .ci/packages $(LAUNCHERS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each extra is installed when a target first needs it, and again if the dependencies or a C file change.
$(VENV)/.%: pyproject.toml setup.py $(C_FILES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable ".[$*]"
	@touch $@
