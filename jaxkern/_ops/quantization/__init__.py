"""Quantized weights and their stored format."""
