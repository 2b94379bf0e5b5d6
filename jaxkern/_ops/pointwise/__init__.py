"""Activations, rotary embeddings and residual sums."""
