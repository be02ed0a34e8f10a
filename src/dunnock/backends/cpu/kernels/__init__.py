"""The kernels. Each is a description, which is its cache key, with a method that emits its code."""
