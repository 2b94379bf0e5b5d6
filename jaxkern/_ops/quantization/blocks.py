"""Between a scale for each block of columns, which a weight holds, and one for each column.

Operations take the second, so that they can split and join columns anywhere.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxkern._mechanism import partitioning
from jaxkern._ops.quantization.leaves import count_groups


def per_column(scales: jax.Array, width: int, columns: int) -> jax.Array:
    """`[..., ceil(N / width)]` to `[..., N]`."""
    scales = jnp.asarray(scales)
    *leading, split = partitioning.explicit_axes(scales)
    if split and columns % width:  # The devices' blocks are not those of their columns.
        spec = PartitionSpec(*(axes or None for axes in leading), None)
        scales = partitioning.moved_to(scales, jax.typeof(scales).sharding.update(spec=spec))
    copies = jnp.broadcast_to(scales[..., None], (*scales.shape, width))
    return _resized(partitioning.flatten(copies, -2), columns)


def per_block(scales: jax.Array, width: int) -> jax.Array:
    """`[..., N]` to `[..., ceil(N / width)]`."""
    count = count_groups(scales.shape[-1], width)
    return partitioning.unflatten(_resized(scales, count * width), -1, (count, width))[..., 0]


def _resized(x: jax.Array, columns: int) -> jax.Array:
    changes = [(0, 0, 0)] * (x.ndim - 1) + [(0, columns - x.shape[-1], 0)]
    return x if columns == x.shape[-1] else jax.lax.pad(x, x.dtype.type(0), changes)
