"""What `benchmarks.fresh` runs. Each takes a model, an .npz of inputs, a back end and a thread count; prints JSON."""
