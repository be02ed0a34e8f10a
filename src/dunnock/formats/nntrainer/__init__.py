"""NNTrainer's INI and `.bin` files. Every tensor has four axes: batch, channel, height and width."""
