"""The interleaved products and their gradients in float64 NumPy, head by head."""

import numpy as np

from rounding import Exact


def _sums(function, arrays, heads, power):
    """Each result as the sum of its terms, raised to that power."""
    arrays = {name: np.asarray(x, float) ** power for name, x in arrays.items()}
    name = "qkv" if "qkv" in arrays else "kv"
    parts = len(name)
    size = arrays[name].shape[-1] // (heads * parts)
    scale = size ** (-power / 2)
    results = {name: np.zeros_like(x) for name, x in arrays.items()}
    results["out"] = results.pop("out_grad")

    for head in range(heads):

        def part(where, name, index=0, parts=1, head=head):
            """A view of one head's `[B, length, D]`."""
            start = (head * parts + index) * size
            return where[name][:, :, start : start + size].swapaxes(0, 1)

        rows = slice(head, None, heads)
        if function.endswith("qk"):
            q, k = ("q",) if parts == 2 else (name, 0, parts), (name, parts - 2, parts)
            grad = arrays["out_grad"][rows] * scale
            results["out"][rows] = part(arrays, *q) @ part(arrays, *k).swapaxes(1, 2) * scale
            part(results, *q)[:] = grad @ part(arrays, *k)
            part(results, *k)[:] = grad.swapaxes(1, 2) @ part(arrays, *q)
        else:
            v, weights, grad = (
                (name, parts - 1, parts),
                arrays["weights"][rows],
                part(arrays, "out_grad"),
            )
            part(results, "out")[:] = weights @ part(arrays, *v)
            part(results, *v)[:] = weights.swapaxes(1, 2) @ grad
            results["weights"][rows] = grad @ part(arrays, *v).swapaxes(1, 2)
    return results


def products(function, arrays, heads):
    """`out`, and each argument's gradient under its name, from the arguments and `out_grad`."""
    values, squares = (_sums(function, arrays, heads, power) for power in (1, 2))
    # Rounding errors add up like a random walk over the terms of the longest sum.
    packed, scores = arrays.get("qkv", arrays.get("kv")), arrays.get("weights", arrays["out_grad"])
    condition = np.sqrt(max(*scores.shape[1:], packed.shape[-1] // (2 * heads)))
    return {name: Exact(x, np.sqrt(squares[name]), condition) for name, x in values.items()}
