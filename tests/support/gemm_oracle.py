"""Grouped GEMMs and mixtures of experts in float64 NumPy, with their gradients."""

import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}
GATES = (*ACTIVATIONS, "clamped_swiglu")


def gate_with_slopes(name, gate, up):
    """The value, and its slopes in both arguments."""
    if name == "clamped_swiglu":
        value, by_gate, by_up = gate_with_slopes(
            "quick_gelu", np.minimum(gate, 7), np.clip(up, -7, 7) + 1
        )
        return value, by_gate * (gate <= 7), by_up * (abs(up) <= 7)
    function, step = ACTIVATIONS[name], 1e-6
    slope = (function(gate + step) - function(gate - step)) / (2 * step)
    if name == "relu":
        slope = gate > 0
    return function(gate) * up, slope * up, function(gate)


def _wide(tree):
    return {k: np.asarray(x, float) for k, x in tree.items() if k not in ("experts", "group_sizes")}


def ragged_dot(arrays, out_grad):
    wide, out_grad = _wide(arrays), np.asarray(out_grad, float)
    out, grads = np.zeros_like(out_grad), {name: np.zeros_like(x) for name, x in wide.items()}
    ends = np.cumsum(arrays["group_sizes"])
    for g, rows in enumerate(map(slice, ends - arrays["group_sizes"], ends)):
        out[rows] = wide["lhs"][rows] @ wide["rhs"][g] + (wide["bias"][g] if "bias" in wide else 0)
        grads["lhs"][rows] = out_grad[rows] @ wide["rhs"][g].T
        grads["rhs"][g] = wide["lhs"][rows].T @ out_grad[rows]
        if "bias" in wide:
            grads["bias"][g] = out_grad[rows].sum(0)
    return out, grads


def moe_mlp(arrays, out_grad, activation, gated=False, gate_first=False, rounds=True):
    """For tokens on one axis. A pair of matrices is `weight_in` and `weight_up`, and so for biases.

    If it `rounds`, the preactivation has the dtype of `x`, which settles its side of any kink.
    """
    wide, out_grad = _wide(arrays), np.asarray(out_grad, float)
    out, grads = np.zeros_like(out_grad), {name: np.zeros_like(x) for name, x in wide.items()}
    parts = [part for part in ("in", "up") if f"weight_{part}" in wide]

    def layer(x, part, expert):
        bias = wide[f"bias_{part}"][expert] if f"bias_{part}" in wide else 0
        return x @ wide[f"weight_{part}"][expert] + bias

    def layer_grad(x, grad, part, expert):
        grads[f"weight_{part}"][expert] = x.T @ grad
        if f"bias_{part}" in wide:
            grads[f"bias_{part}"][expert] = grad.sum(0)
        return grad @ wide[f"weight_{part}"][expert].T

    for expert in range(len(wide["weight_out"])):
        tokens, _ = chosen = np.nonzero(arrays["experts"] == expert)
        x, factors = wide["x"][tokens], wide["weights"][chosen][:, None]
        before = np.concatenate([layer(x, part, expert) for part in parts], 1)
        before = before.astype(arrays["x"].dtype).astype(float) if rounds else before
        order = slice(None, None, 1 if gate_first or len(parts) == 2 else -1)
        hidden, *slopes = gate_with_slopes(
            activation, *(np.split(before, 2, 1)[order] if gated else (before, 1))
        )
        rows = layer(hidden, "out", expert)
        np.add.at(out, tokens, factors * rows)

        grads["weights"][chosen] = (rows * out_grad[tokens]).sum(1)
        hidden_grad = layer_grad(hidden, factors * out_grad[tokens], "out", expert)
        halves = [hidden_grad * slope for slope in (slopes[order] if gated else slopes[:1])]
        for part, grad in zip(
            parts, np.split(np.concatenate(halves, 1), len(parts), 1), strict=True
        ):
            np.add.at(grads["x"], tokens, layer_grad(x, grad, part, expert))
    return out, grads
