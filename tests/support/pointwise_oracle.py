"""The pointwise operations and their gradients in float64 NumPy. Shares no code with jaxkern."""

import math

import numpy as np

from rounding import Exact


def _wide(*arrays):
    return (np.asarray(0 if x is None else x, float) for x in arrays)


def _exact(value, terms):
    return Exact(value, np.broadcast_to(terms, value.shape), 1.0)


def _summed(exact, shape):
    """Over the axes along which an argument of that shape was broadcast."""
    padded = (1,) * (exact.value.ndim - len(shape)) + shape
    axes = tuple(i for i, size in enumerate(padded) if size == 1)
    value, squares = (x.sum(axes).reshape(shape) for x in (exact.value, exact.terms**2))
    return _exact(value, np.sqrt(squares))


# The sigmoid of 2u is (1 + tanh(u)) / 2. These are u's coefficients: linear * (x + cubic * x**3).
_TANH_ARGUMENTS = {
    "gelu_tanh": (math.sqrt(2 / math.pi), 0.044715),
    "silu": (0.5, 0),
    "sigmoid": (0.5, 0),
    "quick_gelu": (1.702 / 2, 0),
}


def activate(name, x):
    """The value, the slope, and the size of the slope's terms."""
    if name == "identity":
        share, change = np.ones_like(x), 0
    elif name == "relu":
        share, change = (x > 0) * 1.0, 0
    elif name == "relu2":
        share, change = np.maximum(x, 0), x > 0
    elif name == "gelu":
        share = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        change = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    else:
        # 1 + tanh(u) is exp(u) / cosh(u), which does not cancel.
        linear, cubic = _TANH_ARGUMENTS[name]
        inner = np.clip(linear * (x + cubic * x**3), -300, 300)
        share = np.exp(inner) / np.cosh(inner) / 2
        change = linear * (1 + 3 * cubic * x**2) / np.cosh(inner) ** 2 / 2
    if name == "sigmoid":
        return share, change, change
    return x * share, share + x * change, share + abs(x * change)


def bias_activation(x, out_grad, activation, bias=None):
    x, out_grad, shift = _wide(x, out_grad, bias)
    value, slope, terms = activate(activation, x + shift)
    x_grad = _exact(out_grad * slope, abs(out_grad) * terms)
    out = _exact(value, abs(x + shift) * terms)
    return {"out": out, "x_grad": x_grad, "bias_grad": _summed(x_grad, shift.shape)}


def gated_activation(gate, out_grad, activation, up=None, bias=None, gate_first=False):
    if up is None:
        packed, shift = _wide(gate, bias)
        order = 1 if gate_first else -1
        gate, up = np.split(packed + shift, 2, -1)[::order]
        apart = gated_activation(gate, out_grad, activation, up)
        halves = (apart["gate_grad"], apart["up_grad"])[::order]
        grad = _exact(*(np.concatenate([x[i] for x in halves], -1) for i in (0, 1)))
        return {"out": apart["out"], "gate_grad": grad, "bias_grad": _summed(grad, shift.shape)}
    gate, up, out_grad = _wide(gate, up, out_grad)
    by_gate, by_up, up_terms = out_grad, out_grad, abs(up)
    if activation == "clamped_swiglu":
        by_gate, by_up = out_grad * (gate <= 7), out_grad * (abs(up) <= 7)
        activation, gate, up = "quick_gelu", np.minimum(gate, 7), np.clip(up, -7, 7)
        up, up_terms = up + 1, np.hypot(up, 1)
    value, slope, terms = activate(activation, gate)
    return {
        "out": _exact(value * up, abs(gate) * up_terms * terms),
        "gate_grad": _exact(by_gate * up * slope, abs(by_gate) * up_terms * terms),
        "up_grad": _exact(by_up * value, abs(by_up * gate) * terms),
    }


def rope(
    x,
    positions,
    out_grad,
    base=1e4,
    frequencies=None,
    rotary_dim=None,
    interleaved=False,
    rotary_start=0,
    axes=None,
):
    """Each pair is a complex number."""
    x, positions, out_grad = _wide(x, positions, out_grad)
    count = (x.shape[-1] - rotary_start if rotary_dim is None else rotary_dim) // 2
    pairs = np.arange(count)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + count)
    real, imaginary = real + rotary_start, imaginary + rotary_start
    (rates,) = _wide(base ** (-pairs / max(count, 1)) if frequencies is None else frequencies)
    times = positions[..., None, None] if axes is None else positions[..., None, list(axes)]

    def turned(array, sign):
        z = (array[..., real] + 1j * array[..., imaginary]) * np.exp(sign * 1j * times * rates)
        value, terms = array.copy(), abs(array)
        value[..., real], value[..., imaginary] = z.real, z.imag
        terms[..., real] = terms[..., imaginary] = abs(z)
        return z, _exact(value, terms)

    (z, out), (z_grad, _) = turned(x, 1), turned(out_grad, 0)
    angle_grad, size = (1j * z * z_grad.conj()).real, abs(z * z_grad)
    by_position = _summed(_exact(angle_grad * rates, size * rates), times.shape).take(
        np.s_[..., 0, :]
    )
    if axes is None:
        by_position = by_position.take((..., 0))
    else:
        picks = np.eye(positions.shape[-1])[list(axes)]
        by_position = _exact(by_position.value @ picks, np.sqrt(by_position.terms**2 @ picks))
    return {
        "out": out,
        "x_grad": turned(out_grad, -1)[1],
        "positions_grad": by_position,
        "frequencies_grad": _summed(_exact(angle_grad * times, size * times), rates.shape),
    }


def rope_qkv(qkv, query_grad, key_grad, value_grad, heads, key_heads, groups=1, **angles):
    shares = {"query": heads // groups, "key": key_heads // groups, "value": key_heads // groups}
    kinds = np.array([name for _ in range(groups) for name in shares for _ in range(shares[name])])
    (x,) = _wide(qkv.reshape(*qkv.shape[:-1], len(kinds), key_grad.shape[-1]))
    out_grad, is_value = np.zeros_like(x), kinds == "value"
    out_grad[..., kinds == "query", :], out_grad[..., kinds == "key", :] = query_grad, key_grad
    exact = rope(x, out_grad=out_grad, **angles)
    out, (grad, terms, _) = exact.pop("out"), exact.pop("x_grad")
    grad[..., is_value, :] = value_grad
    terms = np.where(is_value[:, None], abs(grad), terms)
    return exact | {
        "query": out.take(np.s_[..., kinds == "query", :]),
        "key": out.take(np.s_[..., kinds == "key", :]),
        "value": _exact(x[..., is_value, :], abs(x[..., is_value, :])),
        "qkv_grad": _exact(grad.reshape(qkv.shape), terms.reshape(qkv.shape)),
    }


def _sum_of(*terms):
    return {"out": _exact(sum(terms), np.sqrt(sum(x**2 for x in terms)))}


def residual_add_bias(
    hidden, residual, out_grad, layout, attention=None, attention_bias=None, bias=None, shards=1
):
    h, r, a, ab, b = _wide(hidden, residual, attention, attention_bias, bias)
    if layout == "post_norm":
        return _sum_of(h, r, b)
    return _sum_of(h, a if layout == "parallel" else a / shards, *(x / shards for x in (r, ab, b)))


def moe_residual_mix(residual, mlp_output, residual_weight, mlp_weight, out_grad):
    a, b, a_weight, b_weight = _wide(residual, mlp_output, residual_weight, mlp_weight)
    return _sum_of(a * a_weight, b * b_weight)
