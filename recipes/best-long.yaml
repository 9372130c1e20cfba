# `best` on as much text as a GPU takes for a model of a few billion weights.
calibrate: {init: guided, samples: auto, tokens: 262144, own_text: true, damping: null}
train:
  method: scales
  also: [norms]
  steps: null                  # by the bits
