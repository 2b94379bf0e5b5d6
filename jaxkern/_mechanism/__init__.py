"""Turns an operation's declaration into JAX primitives. See docs/internals/architecture.md."""
