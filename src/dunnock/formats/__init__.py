"""Internal. Model files to graphs."""
