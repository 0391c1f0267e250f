PYTHON ?= python3
BIN := .venv/bin
BIOME := @biomejs/biome@2.6.12

.PHONY: install demo lint test accept bench

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt
	@echo "Installing into .venv. The first time, that takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/pulmo demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/npx --yes --no-update-notifier $(BIOME) ci --error-on-warnings

# One process takes the tests of Ray, and the other those that run in process.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

accept: install
	$(BIN)/pytest -m accept -s --timeout 3600

bench: install
	for stage in read extract vit archive scale train sweep predict pretrain evaluate viewer commands; do $(BIN)/python -m benchmarks.$$stage || exit 1; done
