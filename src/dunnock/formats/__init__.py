"""Reads ONNX, TFLite and NNTrainer files as graphs, and writes graphs back to files."""
