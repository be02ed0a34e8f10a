"""The OpenCL back end: kernels in OpenCL C 1.2, written for each model."""
