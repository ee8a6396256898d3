# Compares the bits of each system with the digests that ship in the package.
name: check

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Two of the digests also depend on the frameworks' own code.
      - run: pip install ".[jax]" "torch==2.13.*" "jax==0.10.*"
      # A hosted Mac reports a GPU that it cannot use.
      - run: samebits check --cpu
