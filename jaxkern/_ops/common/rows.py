"""What the declarations of operations share, most of all those on rows."""

import dataclasses
import itertools
import math
from typing import Any

from jaxkern import _extension
from jaxkern._mechanism.declaration import Shaped

# The kernels index within a row with 32 bits.
_TOO_LONG = 2**30
# They find a broadcast operand's row from at most this many strides.
_MAX_RUNS = 4


def main(buffers: Shaped) -> Any:
    """The first operand of a pass, which holds its rows."""
    return next(iter(buffers.values()))


def workspace(buffers: Shaped) -> int:
    *leading, width = main(buffers).shape
    return _extension.kernels.row_workspace(math.prod(leading), width)


def varying_axes(buffers: Shaped, names: tuple[str, ...], rank: int) -> list[int]:
    """Those of the first `rank` axes along which any of these buffers is not broadcast."""
    shapes = [buffers[name].shape[:rank] for name in names if name in buffers]
    return sorted({axis for shape in shapes for axis, size in enumerate(shape) if size != 1})


def groups(buffers: Shaped, names: tuple[str, ...], leading: tuple[int, ...]) -> int:
    """Into how many sets of adjacent rows the rows fall, if those of a set share these buffers."""
    return math.prod(leading[: max(varying_axes(buffers, names, len(leading)), default=-1) + 1])


def too_long(*sizes: int) -> str | None:
    if max(sizes) < _TOO_LONG:
        return None
    return f"the kernels take rows and strides below 2**30 elements, but one has {max(sizes)}"


def uncovered(operands: Shaped, options: Any, trailing: int = 1) -> str | None:
    """For a main array of that many axes after its leading ones."""
    shape = main(operands).shape
    for name, operand in operands.items():
        pairs = zip(operand.shape, shape[:-trailing], strict=False)
        in_full = (own == size for own, size in pairs if size > 1)
        if sum(is_full for is_full, _ in itertools.groupby(in_full)) > _MAX_RUNS:
            return (
                f"the kernels take at most {_MAX_RUNS} runs of axes that are not broadcast, but "
                f"{name} has the shape {operand.shape} beside {shape}"
            )
    return too_long(*shape[-trailing:])


def attributes(options: Any) -> dict[str, bool | int | float]:
    """Every option that is not None, under its own name."""
    return {name: x for name, x in dataclasses.asdict(options).items() if x is not None}
