"""What jaxkern is compared with: other libraries, and plain JAX, which is also the oracle."""
