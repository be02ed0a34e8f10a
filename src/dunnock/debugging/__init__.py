"""Internal. Seeing inside a model: what is wrong with it, where two ways of running it part, and where time goes."""
