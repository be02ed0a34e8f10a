"""Post-training quantisation: turns a float model into an 8-bit one, and measures what that cost."""
