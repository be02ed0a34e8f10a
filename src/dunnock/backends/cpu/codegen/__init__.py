"""A small language for writing vector LLVM IR from Python."""
