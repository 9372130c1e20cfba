# Sharpness-aware minimization at its authors' radius (Foret et al. 2021), over any recipe.
train: {rule: sam, sam: {rho: 0.05, variant: plain}}
