name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-24.04, python: "3.11", lint: true }
          - { system: ubuntu-24.04-arm, python: "3.12" }
          - { system: windows-2025, python: "3.12" }
          - { system: macos-15, python: "3.12" }
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install OpenMP, which LightGBM needs
        if: runner.os == 'macOS'
        run: brew install libomp
      - name: Install
        # PyTorch's usual build for Linux brings several gigabytes of CUDA.
        run: |
          python -m pip install uv
          python -m uv pip install --system --torch-backend cpu -r requirements-dev.txt -e .
      - name: Lint
        if: matrix.lint
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - name: Test
        run: python -m pytest -n 2 -q -rs

  lowest:
    name: Lowest versions
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-lowest
