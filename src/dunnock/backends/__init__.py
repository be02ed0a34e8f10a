"""Internal. The back-end protocol and its implementations."""
