VERSION := $(shell cat .python-version)
BIN := .venv/bin
# Named after the version, so that an environment of another Python is rebuilt.
INSTALLED := .venv/.installed-$(VERSION)
IS_WANTED := import sys; sys.exit(sys.version_info[:2] != tuple(map(int, "$(VERSION)".split("."))))
PYTHON ?= $(firstword $(foreach name, \
	python$(VERSION) python3 python $(shell uv python find --system $(VERSION) 2>/dev/null), \
	$(shell $(name) -c '$(IS_WANTED)' 2>/dev/null && echo $(name))))

.PHONY: demo test tutorials lint bench install

demo: $(INSTALLED)
	$(BIN)/sbi-vm demo -o demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

tutorials: $(INSTALLED)
	$(BIN)/python tutorials/run.py

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/speed.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python docs/make_api.py --check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(if $(PYTHON),,$(error Python $(VERSION) was not found. Get it from python.org or by `uv python install $(VERSION)`, or pass PYTHON=its/path))
	$(BIN)/python -c '$(IS_WANTED)' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
