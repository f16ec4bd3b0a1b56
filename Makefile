PYTHON ?= python3
BIN := .venv/bin

# Without bytecode, each process that a test starts compiles the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test quick lint install

run: install  ## Open the console. Pass flags as ARGS="--slots 8".
	$(BIN)/iq-console $(ARGS)

test: install
	scripts/install-postgres.sh
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

quick: install  ## The tests that need no model, database, terminal or Ray.
	$(BIN)/pytest -n 2 --dist loadfile -m "not (model or postgres or terminal or cluster or slow)" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt scripts/install.sh scheduler/backends/llama/shortlists.c
	PYTHON=$(PYTHON) scripts/install.sh
	touch $@
