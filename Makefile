PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
CONFIG ?= deploy/quickstart.yaml
BIN := $(abspath $(VENV))/bin
LOOPBACK := $(BIN)/python -m outrider.deploy.loopback
# Tiny models gain nothing from threads, so the cores go to workers.
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(LOOPBACK) $(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder
PACKAGES := actors deploy engine kernels models

.PHONY: install tools serve test test-integration test-slow test-multi-gpu simulate lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt tests/references.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,nixl,ucx]'
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/references --requirement tests/references.txt
	touch $@

tools: $(VENV)/tools/.installed $(VENV)/agents/.installed

$(VENV)/tools/.installed: tests/tools.txt
	$(PYTHON) -m venv $(VENV)/tools
	$(VENV)/tools/bin/python -m pip install --quiet --requirement tests/tools.txt
	touch $@

$(VENV)/agents/.installed: tests/agents.txt
	npm install --silent --no-audit --no-fund --prefix $(VENV)/agents $$(grep -v '^#' tests/agents.txt)
	touch $@

serve: install
	@$(LOOPBACK) $(BIN)/python -m outrider.deploy.runtime.quiet run $(CONFIG)

test: install
	$(PYTEST_IN_PARALLEL) -m 'not integration and not slow and not gpus'

test-integration: install
	$(PYTEST_IN_PARALLEL) -m 'integration and not slow and not gpus'

test-slow: install tools
	$(LOOPBACK) $(BIN)/python -m pytest -m slow

test-multi-gpu: install
	$(LOOPBACK) $(BIN)/python -m pytest -m gpus -rP

simulate: install
	$(BIN)/python -m tests.simulation.run --seeds 100000 --workers $(WORKERS)

# mypy must see the folders as the `outrider` package, which a link gives it.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	view=$$(mktemp -d) && trap 'rm -r "$$view"' EXIT && ln -s "$(CURDIR)" "$$view/outrider" && cd "$$view" && \
	$(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" $(PACKAGES:%=-p outrider.%)
