PYTHON ?= python3
BIN := .venv/bin
# llama.cpp's back end: auto, cuda, rocm, vulkan or cpu. The last one installed is remembered.
BACKEND := $(or $(shell cat .venv/.backend 2>/dev/null),auto)
INSTALL_INPUTS := pyproject.toml constraints.txt $(wildcard scripts/install/*.py) scheduler/backends/llama/sampling/topk.c

# Without bytecode, each process that a test starts compiles the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-device quick lint install runnable

run: runnable  ## Open the console. Pass flags as ARGS="--upstream URL" or ARGS="--model FILE".
	$(BIN)/iq-console $(ARGS)

test: install
	scripts/install-test-programs.sh
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-device: install  ## The tests that need a device: this box's GPU, or else Mesa's lavapipe.
	$(BIN)/python -m scripts.install.lavapipe $(BIN)/pytest tests/device $(ARGS)

quick: install  ## The tests that need no model, database, terminal or other program.
	$(BIN)/pytest -n 2 --dist loadfile -m "not (model or postgres or terminal or isolated or slow)" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed-$(BACKEND)  ## Install everything, with the developers' tools.

# This leaves out llama.cpp, torch and Ray, which iq-console installs when it first needs them.
runnable: .venv/.runnable-$(BACKEND)

# A server runs from a copy of the packages, so it would compile at every start what is not compiled here.
install runnable:
	@$(BIN)/python -m compileall -qq iq_console recordings scheduler workloads || true

.venv/.installed-%: $(INSTALL_INPUTS)
	rm -f .venv/.installed* .venv/.runnable*
	$(PYTHON) -m scripts.install all $*
	echo $* > .venv/.backend
	touch $@ .venv/.runnable-$*

.venv/.runnable-%: $(INSTALL_INPUTS)
	rm -f .venv/.installed* .venv/.runnable*
	$(PYTHON) -m scripts.install run $*
	echo $* > .venv/.backend
	touch $@
