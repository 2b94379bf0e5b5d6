"""Norms and softmaxes."""
