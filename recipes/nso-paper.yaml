# Noise stability as in its authors' experiments: two points, and the Hessian's trace reported.
train:
  rule: nso
  nso: {sigma: 0.01, draws: 1, clean_weight: 0.0, two_point: true}
  hessian_draws: 8
