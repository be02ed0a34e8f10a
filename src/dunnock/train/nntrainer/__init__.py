"""Training as NNTrainer does it, on the same engine as all other training."""
