"""One device's quantized matrices, as the compositions of grouped GEMMs pass them around."""

import dataclasses
import math

import jax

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

    def as_one_entry(self) -> "QuantizedStack":
        matrices, _, columns = self.leaves["scales"].shape
        shape = 1, matrices, self.rows, columns
        assert math.prod(shape) == math.prod(self.shape)
        return dataclasses.replace(self, shape=shape)

    def pays_for(self, rows: int) -> bool:
        """Whether the weight-only kernel suits that many rows in all groups."""
        matrices = len(self.leaves["scales"])
        return 0 < rows * self.options.dtype.itemsize <= _MOST_COLUMN_BYTES * matrices


def floats(weight: jax.Array | QuantizedStack) -> jax.Array:
    if not isinstance(weight, QuantizedStack):
        return weight
    return dequantize_on_device(weight.leaves, weight.rows, weight.options).reshape(weight.shape)
