# Noise stability with one draw and a clean pass, over any recipe.
train: {rule: nso, nso: {sigma: 0.01, draws: 1, clean_weight: 0.5, two_point: false}}
