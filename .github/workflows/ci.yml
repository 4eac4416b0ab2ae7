name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    name: Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include: # The oldest torch that is supported, the one for development, and the newest.
          - { python: "3.10", torch: "2.9.1" }
          - { python: "3.13", torch: "2.13.0" }
          - { python: "3.13", torch: "2.16.0" }
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Install torch for the CPU, without gigabytes of CUDA libraries
        run: |
          python -m venv .venv
          .venv/bin/pip install "torch==$TORCH" --index-url https://download.pytorch.org/whl/cpu
      # Not as root, so the tests that make hosts out of namespaces skip.
      - run: bash .ci/run
