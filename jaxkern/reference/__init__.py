"""Every operation in plain JAX: its definition, and what runs where no kernel does."""
