"""The same in plain JAX: their definition, and what runs where no kernel does."""
