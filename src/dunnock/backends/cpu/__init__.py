"""The CPU back end, which generates machine code for each model through LLVM."""
