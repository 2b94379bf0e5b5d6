"""Layers whose three products take e4m3 operands, in float64 NumPy."""

import ml_dtypes
import numpy as np

from gemm_oracle import gate_with_slopes
from quantized_oracle import dense


def rounded(x, height, width):
    """A matrix with a scale for each such block. Its two divisions are float32's."""
    x = np.array(x, float)
    for i in range(0, x.shape[0], height):
        for j in range(0, x.shape[1], width):
            block = x[i : i + height, j : j + width]
            scale = float(np.float32(abs(block).max() / 448))
            codes = np.float32(block / (scale or 1)).astype(ml_dtypes.float8_e4m3fn)
            block[:] = codes.astype(float) * scale
    return x


def matrices(weight, dtype):
    """A stack of rounded ones. A quantized weight is rounded already."""
    stack = dense(weight).reshape(-1, *weight.shape[-2:])
    if hasattr(weight, "scales"):
        return stack
    return np.array([rounded(x.astype(dtype), 128, 128) for x in stack])


def times(x, matrix):
    return rounded(x, 1, 128) @ matrix


def over_tokens(x, grad):
    return rounded(x, 128, 1).T @ rounded(grad, 128, 1)


def ragged_dot(arrays, out_grad):
    lhs, sizes, out_grad = arrays["lhs"], arrays["group_sizes"], np.asarray(out_grad, float)
    rhs, out = matrices(arrays["rhs"], lhs.dtype), np.zeros_like(out_grad)
    grads = {name: np.zeros(x.shape) for name, x in arrays.items() if name != "group_sizes"}
    for g, rows in enumerate(map(slice, sizes.cumsum() - sizes, sizes.cumsum())):
        out[rows] = times(lhs[rows], rhs[g])
        grads["lhs"][rows] = times(out_grad[rows], rhs[g].T)
        grads["rhs"][g] = over_tokens(lhs[rows], out_grad[rows])
        if "bias" in arrays:
            out[rows] += arrays["bias"][g]
            grads["bias"][g] = out_grad[rows].sum(0)
    return out, grads


def linear(arrays, out_grad, activation="identity"):
    x, bias = arrays["x"], np.asarray(arrays.get("bias", 0), float)
    (weight,) = matrices(arrays["weight"], x.dtype)
    before = (times(x, weight) + bias).astype(x.dtype).astype(float)
    out, slope, _ = gate_with_slopes(activation, before, 1)
    grad = (np.asarray(out_grad, float) * slope).astype(x.dtype).astype(float)
    grads = {"x": times(grad, weight.T), "weight": over_tokens(x, grad), "bias": grad.sum(0)}
    return out, {name: grads[name] for name in arrays}


def moe_mlp(arrays, out_grad, activation, gated):
    """With the names of `gemm_trial.experts`, or of `gemm_trial.dense` for a single expert."""
    dtype, out_grad = arrays["x"].dtype, np.asarray(out_grad, float)
    ones = np.ones((len(out_grad), 1))
    experts, factors = arrays.get("experts", 0 * ones), arrays.get("weights", ones)
    parts = [part for part in ("in", "up") if f"weight_{part}" in arrays]
    weights = {x: matrices(arrays[f"weight_{x}"], dtype) for x in (*parts, "out")}
    biases = {
        x: np.zeros(w.shape[::2]) + np.asarray(arrays.get(f"bias_{x}", 0), float)
        for x, w in weights.items()
    }
    out = np.zeros_like(out_grad)
    grads = {"x": np.zeros(arrays["x"].shape), "weights": np.zeros(experts.shape)}
    grads |= {f"weight_{x}": 0 * w for x, w in weights.items()}
    grads |= {f"bias_{x}": 0 * b for x, b in biases.items()}

    def stored(x):
        return x.astype(dtype).astype(float)

    order = slice(None, None, 1 if len(parts) == 2 else -1)
    for e in range(len(weights["out"])):
        tokens, _ = chosen = np.nonzero(experts == e)
        x, grad, factor = arrays["x"][tokens], out_grad[tokens], factors[chosen][:, None]
        before = stored(np.hstack([times(x, weights[p][e]) + biases[p][e] for p in parts]))
        halves = np.split(before, 2, 1)[order] if gated else (before, 1)
        hidden, *slopes = gate_with_slopes(activation, *halves)
        np.add.at(
            out, tokens, factor * (times(stored(hidden), weights["out"][e]) + biases["out"][e])
        )

        hidden_grad = stored(times(grad, weights["out"][e].T))
        grads["weights"][chosen] = (hidden_grad * hidden).sum(1) + grad @ biases["out"][e]
        grads["weight_out"][e] = over_tokens(stored(factor * hidden), grad)
        grads["bias_out"][e] = (factor * grad).sum(0)
        slopes = slopes[order] if gated else slopes[:1]
        before_grad = stored(np.hstack([factor * hidden_grad * slope for slope in slopes]))
        for part, own in zip(parts, np.split(before_grad, len(parts), 1), strict=True):
            np.add.at(grads["x"], tokens, times(own, weights[part][e].T))
            grads[f"weight_{part}"][e], grads[f"bias_{part}"][e] = over_tokens(x, own), own.sum(0)
    return out, {name: grads[name].reshape(x.shape) for name, x in arrays.items() if name in grads}
