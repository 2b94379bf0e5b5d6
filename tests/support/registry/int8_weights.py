"""Int8 weights for the entries of the quantization and GEMM families."""

import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from registry.export_case import f32

GROUP_SIZE = 4


def weight_from_scales(scales, rows):
    """Values made from the scales are mapped and split along with them."""
    signs = jnp.repeat(scales > 0, GROUP_SIZE, axis=-2)[..., :rows, :]
    ramp = jnp.arange(rows, dtype=jnp.int8).reshape((1,) * (scales.ndim - 2) + (rows, 1))
    values, scales = jnp.where(signs, ramp - 5, 3 - ramp), (scales / 16).astype(jnp.float32)
    return jk.QuantizedWeight(values, scales, group_size=GROUP_SIZE, dtype=jnp.float32)


def stored_weight(rows, group_size):
    values = (np.arange(rows * 16).reshape(rows, 16) % 255 - 127).astype(np.int8)
    return {"values": values, "scales": f32(-(-rows // group_size), 16)}
