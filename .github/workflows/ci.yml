name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # The newest that triton-ascend 3.2 has a wheel for.
      - name: Install a CPU build of torch
        run: |
          for venv in .venv .venv-vllm-0.35 .venv-vllm-0.36 .venv-sglang; do
            python -m venv $venv
            $venv/bin/pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
          done
          python -m venv .venv-oldest-torch
          .venv-oldest-torch/bin/pip install torch==2.7.0 --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
