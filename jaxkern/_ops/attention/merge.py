"""`merge_attention`, the combine step of split-KV: the public function and its primitives."""

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import GRAD, Implementation, Operation, Pass, Shaped
from jaxkern._numerics import wide_dtype
from jaxkern._ops.attention.reference import merge as reference
from jaxkern._ops.common import arguments, pointwise, rows

_OPERANDS = {"out_a": "value_size", "residual_a": "", "out_b": "value_size", "residual_b": ""}


def _uncovered(operands: Shaped, options: None) -> str | None:
    return pointwise.too_wide_a_dtype(operands) or rows.too_long(operands["out_a"].shape[-1])


def _results(operands: Shaped, options: None) -> dict[str, np.dtype]:
    return {"out": operands["out_a"].dtype, "residual": operands["residual_a"].dtype}


# Queries and heads count as batch axes.
_MERGE = primitive.register(
    Operation(
        name="merge_attention",
        forward=Pass("jaxkern_merge_attention_forward", reference.forward),
        backward=Pass("jaxkern_merge_attention_backward", reference.backward),
        axes=_OPERANDS | {"out": "value_size", "residual": ""},
        results=_results,
        saved=lambda operands, options: _OPERANDS,
        recomputes=True,
        required={"out", "residual", "out_grad", *(name + GRAD for name in _OPERANDS)},
        uncovered=_uncovered,
        attributes=lambda options: {},
    )
)


def merge_attention(
    out_a: ArrayLike,
    residual_a: ArrayLike,
    out_b: ArrayLike,
    residual_b: ArrayLike,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Combines attention over two sets of keys by their log-sum-exp (LSE), as split-KV does.

    It takes what `return_residual=True` gave for the same queries over each set. All four arrays
    get gradients. The kernels take bfloat16, float16 and float32.

    A side whose LSE is `-inf` saw no key. It adds nothing, whatever its output holds, and its
    gradients are 0. Two such sides give 0 and `-inf`. Pass `sinks` to only one of the two calls,
    or they count twice.

    A merge is only as exact as its arguments, whereas one call or `ring_attention` keeps their
    rounding errors:

    - The sides' shares come from float32 LSEs, so scores or biases of 1e6 on both sides move them
      by some percent, and -1e9 rounds away how many keys each side had. Mask keys with `mask` or
      `-inf`.
    - JAX adds the two sides' query gradients in the query's dtype, and an offset that the keys
      share cancels only in that sum. At 30 times the keys' spread, bfloat16 leaves an error of
      3.5%. Subtract one mean key from both sides.

    Args:
        out_a: `[..., T, H, E]`, the output over the first set of keys.
        residual_a: `[..., T, H]`, its LSE.
        out_b: The output over the second set, with the shape and dtype of `out_a`.
        residual_b: Its LSE, with the shape of `residual_a`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The output over both sets, in the dtype of `out_a`, and its LSE, in float32 or wider.

    Example:
        ```python
        q, k, v = jax.random.normal(jax.random.key(0), (3, 16, 2, 32))
        first = jk.dot_product_attention(q, k[:10], v[:10], return_residual=True)
        second = jk.dot_product_attention(q, k[10:], v[10:], return_residual=True)
        out, lse = jk.merge_attention(*first, *second)
        assert jnp.allclose(out, jk.dot_product_attention(q, k, v), atol=1e-2)
        ```
    """
    implementation = arguments.implementation(implementation)
    given = zip(_OPERANDS, (out_a, residual_a, out_b, residual_b), strict=True)
    operands = {name: arguments.floats(name, x) for name, x in given}
    first = operands["out_a"]
    arguments.require_axes("out_a", first, 3, "[..., T, H, E]")
    fix = "Attend with the same queries, and values of one size, on both sides"
    arguments.require_shape("out_b", operands["out_b"], first.shape, "that of out_a", fix)
    arguments.require_dtype("out_b", operands["out_b"], "out_a", first)
    wide = wide_dtype(*operands.values())
    for name in ("residual_a", "residual_b"):
        fix = "Pass the second result of the call with return_residual=True"
        arguments.require_shape(
            name, operands[name], first.shape[:-1], "[..., T, H] as in out_a", fix
        )
        operands[name] = operands[name].astype(wide)
    out, lse = pairing.apply(_MERGE, operands, None, implementation, ("out", "residual"))
    return out, lse
