name: pipeline

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11.7"
          cache: pip
          cache-dependency-path: requirements.lock
      - name: Install llama.cpp, for the tests of GGUF
        run: |
          "$CONDA/bin/conda" create --quiet --yes --prefix "$RUNNER_TEMP/llama" --override-channels -c conda-forge 'llama.cpp=*=cpu*'
          echo "$RUNNER_TEMP/llama/bin" >> "$GITHUB_PATH"
      - run: make --keep-going test test-slow

  reproduce:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          # The built-in test text comes with Python, so another version is another protocol.
          python-version: "3.11.7"
          cache: pip
          cache-dependency-path: requirements.lock
      - run: make repro
      - name: Compare the metrics
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.sha }}
        shell: bash
        run: .venv/bin/bitfold gate "$BASE" | tee -a "$GITHUB_STEP_SUMMARY"
