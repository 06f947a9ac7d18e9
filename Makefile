# Each target makes the virtual environment that it needs. All it takes is Python 3.11 or newer.
PYTHON ?= python3
DEV ?= .venv
DEMO ?= .venv-demo
MODELS ?= build/models
ROWS ?=

# The peers report usage over the network unless told not to.
export ORT_DISABLE_TELEMETRY = 1
export OPENVINO_TELEMETRY_OPTOUT = 1
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test lint bench gpu-check cubins conformance clients docs clean

demo: $(DEMO)/installed
	$(DEMO)/bin/tensmith demo

test: lint
	$(DEV)/bin/pytest -n 2 -q

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

bench: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.suite --models "$(MODELS)" $(ROWS)

# It installs nothing: a machine with a GPU has its own build of PyTorch, and often no network.
gpu-check:
	PYTHONPATH=src:.$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu_check $(ARGS)

cubins: $(DEV)/installed
	TENSMITH_ALL_CUBINS=1 $(DEV)/bin/pytest -n 2 -q tests/backends/triton/test_cubins.py

conformance: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.conformance $(ARGS)

docs: $(DEV)/installed
	$(DEV)/bin/python -m docs.generate_operators

clients: $(DEV)/clients-installed
	$(DEV)/bin/python -m benchmarks.clients $(ARGS)

clean:
	rm -rf .venv .venv-demo build dist

$(DEMO)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q --disable-pip-version-check -c requirements-dev.txt -e . onnxruntime
	touch $@

$(DEV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -q --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

$(DEV)/clients-installed: $(DEV)/installed benchmarks/clients/requirements.txt
	$(DEV)/bin/pip install -q --disable-pip-version-check -c requirements-dev.txt -r benchmarks/clients/requirements.txt
	touch $@
