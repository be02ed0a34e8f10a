"""GEMM and convolution by implicit im2col: the kernel, its register-tile micro-kernel, and packing."""
