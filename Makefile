PYTHON ?= python3
BIN := .venv/bin
# Python then compiles only the modules that are used, once, which halves the set-up.
INSTALL := $(BIN)/pip install --quiet --no-compile -c constraints.txt
unexport PYTHONDONTWRITEBYTECODE
# What pip, micromamba and Hugging Face download stays in the clone.
export XDG_CACHE_HOME := $(CURDIR)/build/cache
# Three workers keep two cores busy, since tests also wait.
PYTEST := $(BIN)/pytest -n 3 --dist loadgroup --durations=15

.PHONY: demo test test-all test-gpu servers quick lint reference test-models test-tensorflow test-oldest bench soak

demo: .venv/demo-installed
	$(BIN)/trainpool run pipelines/digits.py -c config/local.yaml
	$(BIN)/trainpool compile pipelines/digits.py -c config/vertex.yaml -o build/digits-vertex.yaml

test: .venv/dev-installed servers
	$(PYTEST) -m "not repeat"

test-all: .venv/dev-installed servers
	TRAINPOOL_TEST_PLAIN_PYTHON=1 $(PYTEST)

# One at a time, since the ranks of each test share the GPUs.
test-gpu: .venv/dev-installed
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		TRAINPOOL_TEST_GPU=1 TRAINPOOL_TEST_PLAIN_PYTHON=1 $(BIN)/pytest -m gpu --durations=15; \
	else \
		echo "Skipped: the torch in .venv sees no GPU. It needs a CUDA build and an NVIDIA driver."; \
	fi

servers:
	sh tests/rigs/install.sh

quick: .venv/dev-installed
	$(PYTEST) -m "not slow"

# mypy and import-linter cannot follow an editable install to the folders that setup.cfg maps in.
lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/hadolint Dockerfile
	rm -rf build/typed && mkdir -p build/typed && cp -r src/trainpool build/typed/
	cp -r components pipelines build/typed/trainpool/
	cd build/typed && ../../$(BIN)/lint-imports --config ../../pyproject.toml
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p trainpool

reference: .venv/dev-installed
	$(BIN)/python docs/reference.py

test-models: .venv/dev-installed
	$(PYTEST) tests/components/test_every_architecture.py

test-tensorflow: .venv/dev-installed
	$(PYTHON) -m venv build/tensorflow
	build/tensorflow/bin/pip install --quiet tensorflow-cpu -e .
	TRAINPOOL_TEST_TENSORFLOW=$(CURDIR)/build/tensorflow/bin/trainpool \
		$(BIN)/pytest tests/components/test_tensorflow.py

test-oldest:
	sh tests/rigs/oldest.sh

# The peers get an environment of their own, with the same torch.
bench: .venv/dev-installed
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet -c constraints.txt torch
	build/peers/bin/pip install --quiet -c constraints.txt accelerate torchx peft trl
	if command -v nvidia-smi; then build/peers/bin/pip install --quiet -c constraints.txt liger-kernel; fi
	$(BIN)/python -m benchmarks $(ONLY)

soak: .venv/dev-installed
	$(BIN)/python -m benchmarks.soak

# torch goes first, or a package that depends on it would choose the version.
.venv/demo-installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) -e ".[torch,vertex]"
	touch $@

.venv/dev-installed: .venv/demo-installed tests/rigs/startup.py
	$(INSTALL) -e ".[torch,vertex,llm,dev]"
	site=$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])') && \
		cp tests/rigs/startup.py $$site/test_startup.py && \
		echo 'import os; "TRAINPOOL_TEST_OWNER" in os.environ and __import__("test_startup")' \
		> $$site/test_startup.pth
	touch $@
