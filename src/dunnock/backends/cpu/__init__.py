"""Internal. The back end that generates machine code for each model."""
