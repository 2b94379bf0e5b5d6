"""One device's quantized matrices, as the compositions of grouped GEMMs pass them around."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays
from jaxkern._ops.quantization import QuantizationOptions, dequantize_on_device

# The weight-only kernel dequantizes a matrix anew for each tile. Past this many bytes in a column
# of the mean group, one dequantized copy and the grouped GEMM are cheaper.
_MOST_COLUMN_BYTES = 256


@dataclasses.dataclass(frozen=True)
class QuantizedStack:
    """Stands in for the floats until a GEMM knows whether it needs them."""

    leaves: Arrays
    """With one leading axis, and a gate's halves side by side."""
    rows: int
    shape: tuple[int, ...]
    """Of the floats."""
    options: QuantizationOptions

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def as_entries(self, batch: tuple[int, ...]) -> "QuantizedStack":
        """`[entries, matrices, rows, columns]`, with the leading axes broadcast to `batch`."""
        leading = self.shape[: len(batch)]

        def spread(leaf: jax.Array) -> jax.Array:
            each = leaf.reshape(*leading, -1, *leaf.shape[1:])
            return jnp.broadcast_to(each, batch + each.shape[len(batch) :]).reshape(
                -1, *leaf.shape[1:]
            )

        leaves, entries = {k: spread(x) for k, x in self.leaves.items()}, math.prod(batch)
        matrices, _, columns = leaves["scales"].shape
        shape = entries, matrices // entries, self.rows, columns
        return dataclasses.replace(self, leaves=leaves, shape=shape)

    def pays_for(self, rows: int) -> bool:
        """Whether the weight-only kernel suits that many rows in all groups."""
        matrices = len(self.leaves["scales"])
        return 0 < rows * self.options.dtype.itemsize <= _MOST_COLUMN_BYTES * matrices


def floats(weight: jax.Array | QuantizedStack) -> jax.Array:
    if not isinstance(weight, QuantizedStack):
        return weight
    return dequantize_on_device(weight.leaves, weight.rows, weight.options).reshape(weight.shape)
