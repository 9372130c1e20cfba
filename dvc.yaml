# resolve reads params.yaml and writes one job file a stage: the parameters that the stage uses,
# and fingerprints of the model, the data and the source files that it imports. Each stage
# depends on its job, so it reruns when one of those changes, and only then.
stages:
  resolve:
    cmd: python -m stages.resolve
    always_changed: true
    params:
      - params.yaml:
    outs:
      - artifacts/resolve

  tokenize:
    cmd: python -m stages.tokenize
    deps:
      - artifacts/resolve/tokenize.json
    outs:
      - artifacts/tokenize
    metrics:
      - metrics/tokenize.json: {cache: false}

  baseline:
    cmd: python -m stages.baseline
    deps:
      - artifacts/resolve/baseline.json
      - artifacts/tokenize/test
    outs:
      - artifacts/baseline
    metrics:
      - metrics/baseline.json: {cache: false}

  calibrate:
    cmd: python -m stages.calibrate
    deps:
      - artifacts/resolve/calibrate.json
      - artifacts/tokenize/train.arrow
      - artifacts/tokenize/calibration.arrow
    outs:
      - artifacts/calibrate
    metrics:
      - metrics/calibrate.json: {cache: false}

  train:
    cmd: python -m stages.train
    deps:
      - artifacts/resolve/train.json
      - artifacts/tokenize/train.arrow
      - artifacts/tokenize/validation.arrow
      - artifacts/tokenize/validation-questions.jsonl
      - artifacts/calibrate
    outs:
      - artifacts/train
    metrics:
      - metrics/train.json: {cache: false}
    plots:
      - metrics/train_loss.csv: {cache: false, x: step, y: loss, title: Training loss}
      - metrics/validation_loss.csv: {cache: false, x: step, y: loss, title: Validation loss}

  fuse:
    cmd: python -m stages.fuse
    deps:
      - artifacts/resolve/fuse.json
      - artifacts/calibrate
      - artifacts/train
    outs:
      - artifacts/fuse
    metrics:
      - metrics/fuse.json: {cache: false}

  ptq:
    cmd: python -m stages.ptq
    deps:
      - artifacts/resolve/ptq.json
      - artifacts/tokenize/train.arrow
      - artifacts/tokenize/calibration.arrow
      - artifacts/fuse
    outs:
      - artifacts/ptq
    metrics:
      - metrics/ptq.json: {cache: false}

  perplexity:
    cmd: python -m stages.perplexity
    deps:
      - artifacts/resolve/perplexity.json
      - artifacts/tokenize/test
      - artifacts/baseline/states
      - artifacts/fuse
      - artifacts/ptq
    outs:
      - artifacts/perplexity
    metrics:
      - metrics/perplexity.json: {cache: false}

  lm_eval:
    cmd: python -m stages.lm_eval
    deps:
      - artifacts/resolve/lm_eval.json
      - artifacts/tokenize/test/last_word.jsonl
      - artifacts/baseline/lm_eval.json
      - artifacts/fuse
      - artifacts/ptq
    outs:
      - artifacts/lm_eval
    metrics:
      - metrics/lm_eval.json: {cache: false}

  answers:
    cmd: python -m stages.answers
    deps:
      - artifacts/resolve/answers.json
      - artifacts/tokenize/test/questions.jsonl
      - artifacts/fuse
      - artifacts/ptq
    outs:
      - artifacts/answers
    metrics:
      - metrics/answers.json: {cache: false}

  export:
    cmd: python -m stages.export
    deps:
      - artifacts/resolve/export.json
      - artifacts/train
      - artifacts/fuse
      - artifacts/ptq
      # For the model card.
      - metrics/tokenize.json
      - metrics/baseline.json
      - metrics/calibrate.json
      - metrics/train.json
      - metrics/ptq.json
      - metrics/perplexity.json
      - metrics/lm_eval.json
      - metrics/answers.json
    outs:
      - artifacts/export
    metrics:
      - metrics/export.json: {cache: false}

  report:
    cmd: python -m stages.report
    deps:
      - artifacts/resolve/report.json
      - artifacts/tokenize/preview.json
      - metrics/tokenize.json
      - artifacts/baseline
      - artifacts/calibrate
      - artifacts/fuse
      - artifacts/ptq
      - artifacts/perplexity
      - artifacts/answers
      - metrics/baseline.json
      - metrics/train.json
      - metrics/train_loss.csv
      - metrics/validation_loss.csv
      - metrics/ptq.json
      - metrics/perplexity.json
      - metrics/lm_eval.json
      - metrics/answers.json
      - metrics/export.json
    outs:
      - artifacts/report
