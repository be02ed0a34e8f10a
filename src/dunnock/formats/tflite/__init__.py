"""TFLite files to graphs, and back."""
