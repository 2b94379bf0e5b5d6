"""Whole models, for the benchmarks of a training step and a decode step."""
