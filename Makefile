# `make demo` and `make test` do all their own set-up, in .venv and .tools.
PYTHON ?= python3
# A command to run the demo and the tests through, such as a sandbox.
WRAP ?=
PYTEST_ARGS ?=
# A folder with KubeRay's definitions, to validate deploy/ against.
export KUBERAY_CRDS ?=

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/minio/bin:$(CURDIR)/.tools/kustomize/bin:$(CURDIR)/.tools/promtool/usr/bin

.PHONY: demo test test-slow test-all test-clouds faults lint docs reference check-package s3-server deploy-tools

demo: .venv/core
	$(WRAP) $(BIN)/ckpt-service demo

PYTEST := $(WRAP) $(BIN)/pytest -n 2 --dist loadgroup

test: .venv/dev s3-server
	$(PYTEST) -m 'not slow and not clouds' $(PYTEST_ARGS)

test-slow: .venv/dev s3-server deploy-tools
	$(PYTEST) -m 'slow and not soak' $(PYTEST_ARGS)

test-all: test test-slow

# The stores' tests on az:// and gs://. Azurite needs npm.
test-clouds: .venv/dev
	$(INSTALL) adlfs gcsfs gcp-storage-emulator
	test -d .tools/azurite || npm install --silent --prefix .tools/azurite azurite
	PATH="$$PATH:$(CURDIR)/.tools/azurite/node_modules/.bin" $(WRAP) $(BIN)/pytest -m clouds $(PYTEST_ARGS)

faults: .venv/dev s3-server
	$(WRAP) $(BIN)/python -m tests.faults
	$(WRAP) $(BIN)/pytest -m soak

check-package: .venv/core
	tests/check-package $(WRAP)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

reference: .venv/dev
	$(BIN)/python docs/reference.py

s3-server: .venv/dev
	@tests/get-s3-server $(INSTALL)

deploy-tools:
	@tests/get-deploy-tools

.venv/core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/core
	$(INSTALL) --editable '.[test,lint,docs]'
	$(INSTALL) --no-deps timm  # for its optimizers, which need no torchvision
	$(INSTALL) --no-deps torchtitan spmd_types  # for its checkpoint manager and containers, which need no more
	touch $@
