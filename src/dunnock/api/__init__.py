"""Internal. The objects that the top-level package exports."""
