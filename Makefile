# `make demo` and `make test` do all their own set-up, in .venv and .tools.
PYTHON ?= python3
# A command to run the demo and the tests through, such as a sandbox.
WRAP ?=
PYTEST_ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/minio/bin

.PHONY: demo test lint s3-server

demo: .venv/core
	$(WRAP) $(BIN)/ckpt-service demo

test: .venv/dev s3-server
	$(WRAP) $(BIN)/pytest $(PYTEST_ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

s3-server: .venv/dev
	@tests/get-s3-server $(INSTALL)

.venv/core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/core
	$(INSTALL) --editable '.[test,lint]'
	touch $@
