"""`python -m jaxkern --check`: each family's kernels, against the reference and the clock."""
