# The defaults, for a params.yaml that has other values: the least KL for the time.
calibrate: {init: guided, samples: auto, tokens: null, own_text: true, damping: null}
train:
  method: scales
  also: [norms]
  steps: null                  # by the bits
