"""The zigzag layout, which gives each device of a causal ring an early and a late chunk."""

from typing import Any

import numpy as np

from jaxkern._ops.common import arguments


def chunks_of(device: Any, devices: int) -> tuple[Any, Any]:
    """Which of the sequence's `2 * devices` chunks a device holds, in order."""
    return device, 2 * devices - 1 - device


def zigzag_order(length: int, devices: int) -> np.ndarray:
    """The indices that put a sequence in the order of `ring_attention`'s `layout="zigzag"`.

    Of `2N` equal chunks, device `n` then holds chunks `n` and `2N - 1 - n`. The indices are also
    the reordered tokens' positions, as `rope` needs them, and their `argsort` restores the order.

    Args:
        length: Of the whole sequence. A multiple of `2 * devices`, below `2**31`.
        devices: `N`, the size of the mesh axis that splits the sequence.

    Returns:
        A NumPy int32 array, `[length]`.

    Example:
        ```python
        order = jk.zigzag_order(8, 2)
        assert order.tolist() == [0, 1, 6, 7, 2, 3, 4, 5]
        tokens = jnp.arange(100, 108)
        assert (tokens[order][order.argsort()] == tokens).all()
        ```
    """
    length, devices = arguments.integer("length", length), arguments.count("devices", devices)
    if not 0 <= length <= arguments.INT32_MAX:
        raise ValueError(
            f"length must lie in [0, 2**31), but got {length}. Pass the whole sequence's length."
        )
    if excess := length % (2 * devices):
        raise ValueError(
            f"length must be a multiple of 2 * devices = {2 * devices}, but got {length}. "
            f"Pad the sequence to {length - excess + 2 * devices}."
        )
    chunks = np.arange(length, dtype=np.int32).reshape(2 * devices, length // (2 * devices))
    return chunks[np.stack(chunks_of(np.arange(devices), devices), 1)].ravel()
