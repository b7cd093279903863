name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest, python: "3.10", pins: "torch==2.11.* transformers==5.17.*" }
          - { name: newest, python: "3.13", pins: "" }
    name: ${{ matrix.name }} torch
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: tr ' ' '\n' <<< "${{ matrix.pins }}" > "$RUNNER_TEMP/constraints.txt"
      - run: .ci/run
        env:
          PIP_CONSTRAINT: ${{ runner.temp }}/constraints.txt
          PIP_NO_CACHE_DIR: "1" # torch's CUDA wheels take much of a runner's disk, so keep no second copy
