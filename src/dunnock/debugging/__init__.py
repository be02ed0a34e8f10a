"""Debugging tools: `check` for what is wrong, `verify` for where two runs part, `profile` for where time goes."""
