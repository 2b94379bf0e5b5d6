"""`attention_softmax`: the public function and the declaration of its primitives."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Derived, Implementation, Operation, Pass
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.common import attention_arguments as check
from jaxkern._ops.rowwise.reference import attention_softmax as reference

_SCORES = dict.fromkeys(("x", "out", "bias", "mask", "logit_grad"), "heads queries keys")

ATTENTION_SOFTMAX = primitive.register(
    Operation(
        name="attention_softmax",
        forward=Pass("jaxkern_attention_softmax_forward", reference.forward, rows.workspace),
        backward=Pass("jaxkern_attention_softmax_backward", reference.backward, rows.workspace),
        axes=_SCORES | {"scale": "", "alibi_slopes": "heads", "query_offset": ""},
        independent={"heads"},
        broadcast={"bias", "mask", "scale", "alibi_slopes", "query_offset"},
        results=lambda operands, options: {"out": operands["x"].dtype},
        saved=lambda operands, options: operands,
        required={"out", "x_grad", "out_grad"},
        derived={
            "bias_grad": Derived("logit_grad", reference.bias_grad),
            "scale_grad": Derived("logit_grad", reference.scale_grad),
            "alibi_slopes_grad": Derived("logit_grad", reference.alibi_slopes_grad),
        },
        uncovered=rows.uncovered,
        attributes=rows.attributes,
    )
)


def attention_softmax(
    scores: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: ArrayLike = 0,
    alibi_slopes: ArrayLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Scale, bias, masks and softmax of attention scores, in one pass.

    The arguments mean what they do in `dot_product_attention`. Query `i` stands at position
    `p = i + query_offset`. The softmax is that of
    `scale * scores + bias - alibi_slopes[h] * abs(p - j)` over the keys `j` that it sees. A fully
    masked query gives 0.

    The kernels take every option, with the dtypes and limits of `softmax`; `bias` and `mask` count
    as its `where`. The gradient of `bias`, `alibi_slopes` or a traced `scale` needs a float32
    temporary of the scores' shape.

    Args:
        scores: `[..., H, T, S]`, with any number of batch axes.
        bias: Broadcasts to the scores; `-inf` masks a key.
        mask: Boolean, True where a key is visible. Broadcasts to the scores.
        scale: Multiplies the scores. May be traced.
        is_causal: Masks the keys with `j > p`.
        local_window_size: A sliding window, `(left, right)` or one int for both. Masks the keys
            outside `p - left <= j <= p + right`.
        query_offset: An int, a traced scalar or `[...]`. `S - T` aligns the last query and key.
        alibi_slopes: `[H]`, the ALiBi slopes.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The attention weights, with the shape and dtype of `scores`.

    Example:
        ```python
        weights = jk.attention_softmax(jnp.zeros((1, 2, 2)), is_causal=True)
        assert weights.tolist() == [[[1, 0], [0.5, 0.5]]]
        ```
    """
    implementation = arguments.implementation(implementation)
    x = arguments.floats("scores", scores)
    arguments.require_axes("scores", x, 3, "[..., H, T, S]")
    batch, heads, wide = x.shape[:-3], x.shape[-3], wide_dtype(x)
    operands = {"x": x} | check.bias_and_mask(bias, mask, x.shape)
    if "bias" in operands and operands["bias"].dtype == jnp.float64:
        operands["bias"] = operands["bias"].astype(wide)
    if alibi_slopes is not None:
        slopes = check.per_head("alibi_slopes", alibi_slopes, batch, heads)
        operands["alibi_slopes"] = slopes.astype(wide)

    scale = check.scale(scale, x)
    query_offset = check.query_offset(query_offset, batch)
    if not isinstance(scale, float):
        operands["scale"] = scale
    if not isinstance(query_offset, int):
        operands["query_offset"] = query_offset
    left, right = check.window(local_window_size) or (None, None)
    options = reference.Options(
        scale=scale if isinstance(scale, float) else None,
        query_offset=query_offset if isinstance(query_offset, int) else None,
        left=left,
        right=0 if arguments.flag("is_causal", is_causal) else right,
    )
    return pairing.apply(ATTENTION_SOFTMAX, operands, options, implementation, ("out",))[0]
