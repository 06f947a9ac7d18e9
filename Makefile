# Each target makes the virtual environment that it needs. All it takes is Python 3.11 or newer.
PYTHON ?= python3
DEV ?= .venv
DEMO ?= .venv-demo
LOWEST ?= .venv-lowest
WINDOWS ?= .venv-windows
ARM ?= .venv-arm
MODELS ?= build/models
ROWS ?=

# These run without PyTorch, OpenVINO or scikit-learn.
LOWEST_TESTS = $(addprefix tests/,backends/cpu cli compiler frontend ops platforms runtime schedule tiling tools/optimize test_files.py)
# An emulator is slow, so these are what differs on Arm.
ARM_TESTS = tests/platforms tests/runtime/test_built.py $(addprefix tests/backends/cpu/test_,two_by_two.py narrow.py compressed.py)

# The peers report usage over the network unless told not to.
export ORT_DISABLE_TELEMETRY = 1
export OPENVINO_TELEMETRY_OPTOUT = 1
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: demo test test-lowest test-windows test-arm lint bench gpu-check cubins conformance clients docs clean

demo: $(DEMO)/installed
	$(DEMO)/bin/tensmith demo

test: lint
	$(DEV)/bin/pytest -n 2 -q

# The next three take pytest's arguments in ARGS. See docs/platforms.md.
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -q $(or $(ARGS),$(LOWEST_TESTS))

test-windows: $(WINDOWS)/python
	$(WINDOWS)/python -m pytest -q -rs $(ARGS)

test-arm: $(ARM)/python
	$(ARM)/python -m pytest -q -rs $(or $(ARGS),$(ARM_TESTS))

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

bench: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.suite --models "$(MODELS)" $(ROWS)

# It installs nothing: a machine with a GPU has its own build of PyTorch, and often no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

cubins: $(DEV)/installed
	TENSMITH_ALL_CUBINS=1 $(DEV)/bin/pytest -n 2 -q tests/backends/triton/test_cubins.py

conformance: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.conformance $(ARGS)

docs: $(DEV)/installed
	$(DEV)/bin/python -m docs.generate_operators

clients: $(DEV)/clients-installed
	$(DEV)/bin/python -m benchmarks.clients $(ARGS)

clean:
	rm -rf .venv .venv-demo .venv-lowest .venv-windows .venv-arm build dist

$(DEMO)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q --disable-pip-version-check -c requirements-dev.txt -e . onnxruntime
	touch $@

$(DEV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -q --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

$(LOWEST)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install -q --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip install -q --python $(LOWEST) --resolution lowest-direct -e ".[photos,text]" \
		$$(grep -E '^(onnxruntime|pytest)==' requirements-dev.txt)
	touch $@

$(WINDOWS)/python: tests/platforms/wine.sh pyproject.toml requirements-dev.txt
	$< $(WINDOWS)

$(ARM)/python: tests/platforms/qemu.sh pyproject.toml requirements-dev.txt
	$< $(ARM)

$(DEV)/clients-installed: $(DEV)/installed benchmarks/clients/requirements.txt
	$(DEV)/bin/pip install -q --disable-pip-version-check -c requirements-dev.txt -r benchmarks/clients/requirements.txt
	touch $@
