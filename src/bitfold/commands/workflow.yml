# Runs the pipeline for each pull request, posts how the metrics differ, and fails if they got worse.
name: bitfold

on: pull_request

permissions:
  contents: read
  pull-requests: write

defaults:
  run:
    shell: bash
    working-directory: PROJECT

jobs:
  metrics:
    runs-on: ubuntu-latest
    env:
      BASE: ${{ github.event.pull_request.base.sha }}
      HF_TOKEN: ${{ secrets.HF_TOKEN }} # for a gated or private model
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The built-in test text comes with Python, so another version is another protocol.
          python-version: PYTHON
      - name: Install
        run: pip install -r requirements-bitfold.txt
      - name: Run the pipeline
        run: |
          if [ -n "$(dvc remote list)" ]; then dvc pull --allow-missing; fi
          dvc repro
      - name: Compare the metrics
        run: |
          status=0
          bitfold gate "$BASE" > "$RUNNER_TEMP/gate.md" 2>&1 || status=$?
          { echo '```'; bitfold summary; echo '```'; cat "$RUNNER_TEMP/gate.md"; } > "$RUNNER_TEMP/metrics.md"
          cat "$RUNNER_TEMP/metrics.md" >> "$GITHUB_STEP_SUMMARY"
          exit "$status"
      - name: Post them
        # A fork's pull request may not comment, and has them in the job's summary.
        if: ${{ !cancelled() && !github.event.pull_request.head.repo.fork }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          if [ -f "$RUNNER_TEMP/metrics.md" ]; then
            gh pr comment "$NUMBER" --body-file "$RUNNER_TEMP/metrics.md"
          fi
