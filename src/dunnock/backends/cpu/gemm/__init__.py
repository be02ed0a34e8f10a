"""GEMM and convolution by implicit im2col: one driver, and a micro-kernel for each number format."""
