"""LLVM IR to machine code, through the disk cache. Only this package imports llvmlite for compiling."""
