"""The training methods: how each readies a model, and how what trained is folded back."""
