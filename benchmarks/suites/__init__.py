"""The cases of each family of kernels, by suite."""
