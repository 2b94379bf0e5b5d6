"""Quantized weights for the entries of the quantization and GEMM families."""

import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from quantized_oracle import packed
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


def stored_formats(rows):
    """What `in_formats` takes, for up to 64 rows."""
    codes = np.arange(rows * 16).reshape(rows, 16) % 113
    return {"words": packed(codes % 16), "codes": codes.astype(np.uint8)}


def in_formats(words, codes):
    """An int4, an mxfp4 and an fp8 weight."""
    common, small = {"dtype": jnp.bfloat16, "rows": len(codes)}, codes[: len(words)] % 8
    int4 = {"zero_points": small, "group_size": 32, "format": "int4"}
    bytes_, scale = codes.view(jnp.float8_e4m3fn), jnp.full((1, 1), 1 / 256, jnp.float32)
    return (
        jk.QuantizedWeight(words, (small / 64).astype(jnp.float16), **int4, **common),
        jk.QuantizedWeight(words, small + 116, format="mxfp4", **common),
        jk.QuantizedWeight(bytes_, scale, format="fp8", **common),
    )
