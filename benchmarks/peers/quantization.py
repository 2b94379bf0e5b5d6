"""Symmetric int8 quantization in plain JAX, with a scale for each group along K."""

import jax
import jax.numpy as jnp


def quantize(weight: jax.Array, group_size: int) -> tuple[jax.Array, jax.Array]:
    grouped = weight.astype(jnp.float32).reshape(-1, group_size, weight.shape[1])
    scales = abs(grouped).max(1) / 127
    return jnp.rint(grouped / scales[:, None]).astype(jnp.int8).reshape(weight.shape), scales


def dequantize(values: jax.Array, scales: jax.Array) -> jax.Array:
    grouped = values.reshape(len(scales), -1, values.shape[1])
    return (grouped * scales[:, None]).reshape(values.shape)
