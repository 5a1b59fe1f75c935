PYTHON_VERSION ?= $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
UV := .uv/bin/uv

.PHONY: demo test lint docs bench pins

demo: $(VENV)/with-core
	$(BIN)/polyadic demo

test: $(VENV)/with-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(TESTS)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/with-docs
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks

pins: | $(UV)
	$(UV) pip compile --quiet --upgrade --all-extras --python-version $(PYTHON_VERSION) \
		--no-header --no-annotate --output-file constraints.txt pyproject.toml

# Any python3 can install uv, which then finds or downloads the interpreter of .python-version.
$(UV):
	python3 -m venv .uv
	.uv/bin/pip install --quiet --disable-pip-version-check uv

$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --no-project --python $(PYTHON_VERSION) $(VENV)

$(VENV)/with-%: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(UV) pip install --quiet --python $(VENV) --constraints constraints.txt \
		--editable '.$(if $(filter core,$*),,[$*])'
	touch $@
