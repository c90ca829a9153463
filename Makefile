PYTHON ?= python3
BIN := .venv/bin
SLURM := tests/support/local-slurm.sh
SNAKEFILES := Snakefile rules workflow/project/Snakefile
INSTALLED := .venv/installed

.PHONY: demo test test-slow test-slurm lint format setup

demo: setup
	@$(BIN)/robomill run experiment=demo

# Otherwise every pytest process compiles all tests anew.
test test-slow test-slurm: export PYTHONDONTWRITEBYTECODE =

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: setup
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

test-slurm: export LOCAL_SLURM_DIR ?= /tmp/robomill-slurm
test-slurm: setup
	trap '$(SLURM) stop' EXIT INT TERM; $(SLURM) start && $(BIN)/pytest -m slurm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check $(SNAKEFILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/snakefmt $(SNAKEFILES)

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard envs/*.txt)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "robomill needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement envs/requirements.txt
	$(BIN)/pip install --quiet --no-deps --requirement envs/no-deps.txt --requirement envs/no-deps-tests.txt --editable .
	@$(BIN)/python -m compileall -q src # or, where Python may not write bytecode, every job does
	@touch $@
