PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo run test lint pins clean

demo: $(VENV)/.product
	$(BIN)/recovery-proxy demo $(ARGS)

run: $(VENV)/.product
	@test -n '$(UPSTREAM)$(ARGS)'"$$RECOVERY_UPSTREAM__BASE_URL" || grep -q '^ *base_url' config.toml || \
		{ echo 'No upstream is set: use make run UPSTREAM=URL, or set upstream.base_url in config.toml.' >&2; exit 2; }
	$(BIN)/recovery-proxy --config config.toml $(if $(UPSTREAM),--upstream '$(UPSTREAM)') $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --dist loadgroup $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Regenerate constraints.txt with the latest releases. Requires uv.
pins:
	uv pip compile -q --upgrade --universal --python-version 3.15 --all-extras --no-header --no-annotate \
		pyproject.toml -o constraints.txt

clean:
	rm -rf $(VENV) dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("recovery-proxy needs Python 3.15 or newer: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,redis,otel]'
	@touch $@ $(VENV)/.product
