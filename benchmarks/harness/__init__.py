"""Checks, times and reports any family of kernels."""
