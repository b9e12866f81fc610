PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test faults lint bench constraints

demo: $(READY)
	$(BIN)/fedassay demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

faults: $(READY)
	unshare --net --mount $(BIN)/pytest -v tests/faults/scenarios.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/commands.py $(STUDY)
	$(BIN)/python benchmarks/ratios.py
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/reading.py
	$(BIN)/python benchmarks/rehearsal.py $(STUDY)

constraints: $(READY)
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.new
	mv constraints.new constraints.txt

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedassay needs Python 3.11: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
