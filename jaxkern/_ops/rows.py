"""What the declarations of all operations on rows share."""

import dataclasses
import math
from typing import Any

from jaxkern import _extension
from jaxkern._mechanism.declaration import Shaped

# The kernels index within a row with 32 bits.
_TOO_LONG = 2**30


def main(buffers: Shaped) -> Any:
    """The first operand of a pass, which holds its rows."""
    return next(iter(buffers.values()))


def workspace(buffers: Shaped) -> int:
    *leading, width = main(buffers).shape
    return _extension.kernels.row_workspace(math.prod(leading), width)


def too_long(*sizes: int) -> str | None:
    if max(sizes) < _TOO_LONG:
        return None
    return f"the kernels take rows and strides below 2**30 elements, but one has {max(sizes)}"


def uncovered(operands: Shaped, options: Any) -> str | None:
    return too_long(main(operands).shape[-1])


def attributes(options: Any) -> dict[str, bool | int | float]:
    """Every option that is not None, under its own name."""
    return {name: x for name, x in dataclasses.asdict(options).items() if x is not None}
