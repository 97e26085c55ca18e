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

.PHONY: demo test test-slow test-oldest test-all test-soak test-soak-oldest test-series test-table test-clouds test-slurm
.PHONY: faults lint docs reference check-package s3-server deploy-tools

demo: .venv/core
	$(WRAP) $(BIN)/ckpt-service demo

PYTEST := $(WRAP) $(BIN)/pytest -n 2 --dist loadgroup

test: .venv/dev s3-server
	$(PYTEST) -m 'not slow and not soak and not clouds' $(PYTEST_ARGS)

test-slow: .venv/dev .tools/deepspeed s3-server deploy-tools
	$(PYTEST) -m 'slow and not soak and not slurm' $(PYTEST_ARGS)

# The tests of Trainer, exports and imports, on the oldest Transformers that is supported.
OLDEST := PYTHONPATH=$(CURDIR)/.tools/transformers-oldest $(PYTEST) -p no:huggingface_hub -k 'not lightning and not accelerate'
TABLE := tests/integrations/test_table.py
OF_TRANSFORMERS := table transformers trainer_rollback best_model released_runs exports adapter_exports pretrained_imports

test-oldest: .venv/dev .tools/transformers-oldest s3-server
	$(OLDEST) -m 'not slow and not soak' $(OF_TRANSFORMERS:%=tests/integrations/test_%.py) $(PYTEST_ARGS)

test-all: test test-slow test-oldest

# The stores' tests on az:// and gs://. Azurite needs npm.
test-clouds: .venv/dev
	$(INSTALL) adlfs gcsfs gcp-storage-emulator
	test -d .tools/azurite || npm install --silent --prefix .tools/azurite azurite
	PATH="$$PATH:$(CURDIR)/.tools/azurite/node_modules/.bin" $(WRAP) $(BIN)/pytest -m clouds $(PYTEST_ARGS)

# deploy/slurm.sbatch on a cluster of one node. It needs root, and Debian's slurmctld, slurmd and slurm-client.
test-slurm: .venv/dev s3-server
	$(WRAP) $(BIN)/pytest -m slurm $(PYTEST_ARGS)

# All that `test-all` leaves out.
faults: test-soak test-soak-oldest test-series

test-soak: .venv/dev .tools/deepspeed s3-server deploy-tools
	$(PYTEST) -m soak $(PYTEST_ARGS)

test-soak-oldest: .venv/dev .tools/transformers-oldest s3-server
	$(OLDEST) -m 'soak and not slow' $(OF_TRANSFORMERS:%=tests/integrations/test_%.py) $(PYTEST_ARGS)

test-series: .venv/dev
	$(WRAP) $(BIN)/python -m tests.faults

test-table: .venv/dev .tools/transformers-oldest s3-server
	$(PYTEST) -m 'soak or slow' $(TABLE) $(PYTEST_ARGS)
	$(OLDEST) -m soak $(TABLE)::test_every_break $(PYTEST_ARGS)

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

.tools/transformers-oldest: Makefile | .venv/dev
	$(BIN)/pip install --quiet --disable-pip-version-check --upgrade --no-deps --target $@ \
		transformers==5.17.0 huggingface_hub==1.33.0 httpx==0.29.0 httpcore==1.0.9
	touch $@

# Not in .venv, since Trainer and Accelerate change wherever it can be imported. Only the ranks of its tests see it.
.tools/deepspeed: constraints.txt | .venv/dev
	DS_ACCELERATOR=cpu $(INSTALL) --upgrade --no-deps --target $@ deepspeed einops hjson ninja py-cpuinfo
	touch $@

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
