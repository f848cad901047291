# Each target sets up what it needs in .venv.

PYTHON ?= python3
PORT ?= 30000
BIN := .venv/bin
INSTALLED := .venv/.installed
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test lint e2e crds constraints

# Serve examples/chat.yaml as local processes, print a first answer and the page's address, and keep serving until Ctrl-C.
run: $(INSTALLED)
	@exec $(BIN)/splitserve up -f examples/chat.yaml --port $(PORT) --ask "What is the capital of France?"

# Many tests wait on servers, so even two cores take four workers. Many start an interpreter, which needs its bytecode.
test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Start a throw-away cluster, build the images, and run e2e/ on it. docs/kubernetes.md says what this needs.
e2e: $(INSTALLED)
	e2e/run.sh

# Generate crds/ and the CRD chart from the resource models.
crds: $(INSTALLED)
	$(BIN)/python -m splitserve_operator.resource.crd

# Pin what .venv holds. Which Triton and CUDA libraries fit depends on the build of torch, so those are left to it.
constraints:
	{ echo '# The versions that the tests and the images use. Refresh with `make constraints`.'; \
	  $(BIN)/python -m pip freeze --exclude-editable | grep -Eiv '^(triton|nvidia-|cuda-)' | sed 's/+.*//'; } > constraints.txt

# torch goes first, so that the build of it decides which Triton is installed.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Splitserve needs Python 3.11 or newer: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) torch==2.13.0
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@
