"""Norms, softmaxes and losses in float64 NumPy, with their gradients. Shares no code with jaxkern.

Each takes the public function's arguments and the cotangents, and gives every result by name.
"""

import numpy as np

from rounding import Exact


def _float64(x, default=None):
    return np.asarray(default if x is None else x, np.float64)


def _mean(x):
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def _root_sum_of_squares(x, axis):
    return np.sqrt(np.square(x).sum(axis, keepdims=True))


def _largest_finite(x):
    return float(np.max(abs(x), where=np.isfinite(x), initial=0))


def _exact(results, condition):
    return {name: Exact(*np.broadcast_arrays(*pair), condition) for name, pair in results.items()}


def _summed_to(like, shares, terms):
    """A gradient and its terms, summed over the axes along which `like` was broadcast."""
    shape = (1,) * (shares.ndim - np.ndim(like)) + np.shape(like)
    axes = tuple(i for i, size in enumerate(shape) if size == 1)
    sums = shares.sum(axes), _root_sum_of_squares(terms, axes)
    return tuple(x.reshape(np.shape(like)) for x in sums)


def _norm(
    centers,
    x,
    out_grad,
    residual=None,
    scale=None,
    bias=None,
    input_bias=None,
    total_grad=None,
    mean_grad=None,
    variance_grad=None,
    begin_axis=-1,
    epsilon=1e-6,
    return_stats=False,
    scale_offset=0,
):
    shape, leading = x.shape, x.shape[:begin_axis]
    flat = int(np.prod(leading)), int(np.prod(shape[begin_axis:]))
    total = _float64(x)
    if residual is not None:
        total = _float64(
            (total + _float64(residual) + _float64(input_bias, 0)).astype(residual.dtype)
        )
    total, out_grad = total.reshape(flat), _float64(out_grad).reshape(flat)

    def unflattened(weight):
        return weight if weight.ndim in (0, x.ndim) else weight.reshape(shape[begin_axis:])

    gain, shift = (
        np.broadcast_to(unflattened(weight), shape).reshape(flat)
        for weight in (_float64(scale, 1) + scale_offset, _float64(bias, 0))
    )

    mean = _mean(total) * centers
    deviation = total - mean
    variance = _mean(np.square(deviation))
    spread = np.sqrt(variance + epsilon)
    normed, upstream = deviation / spread, out_grad * gain
    grad = (upstream - _mean(upstream) * centers - normed * _mean(upstream * normed)) / spread
    size = 1 + abs(normed)
    grad_terms = (
        abs(upstream) + size * np.sqrt(_mean(np.square(upstream * size)) / max(flat[1], 1))
    ) / spread
    extras = [] if total_grad is None else [_float64(total_grad).reshape(flat)]
    if mean_grad is not None:
        extras.append(_float64(mean_grad).reshape(-1, 1) / max(flat[1], 1))
        extras.append(_float64(variance_grad).reshape(-1, 1) * 2 * deviation / max(flat[1], 1))
    for extra in extras:
        grad, grad_terms = grad + extra, grad_terms + abs(extra)

    def shaped(shape, *arrays):
        return tuple(array.reshape(shape) for array in arrays)

    results = {
        "out": shaped(shape, normed * gain + shift, size * abs(gain) + abs(shift)),
        "total": shaped(shape, total, total * 0),
        "mean": shaped(leading, mean, spread),
        "variance": shaped(leading, variance, variance),
    } | dict.fromkeys(("x_grad", "residual_grad"), shaped(shape, grad, grad_terms))
    for name, weight, shares, terms in (
        ("scale_grad", scale, out_grad * normed, out_grad * size),
        ("bias_grad", bias, out_grad, out_grad),
        ("input_bias_grad", input_bias, grad, grad_terms),
    ):
        if weight is not None:
            sums = _summed_to(unflattened(weight), *shaped(shape, shares, terms))
            results[name] = shaped(weight.shape, *sums)
    # Subtracting the mean leaves its rounding error beside the spread.
    return _exact(results, 2 + _largest_finite(total / spread))


def layer_norm(**arguments):
    return _norm(True, **arguments)


def rms_norm(**arguments):
    return _norm(False, **arguments)


add_layer_norm, add_rms_norm = layer_norm, rms_norm


def _log_probabilities(logits):
    """Over the last axis, with `-inf` throughout a row that has nothing else."""
    peak = logits.max(-1, keepdims=True, initial=-np.inf)
    shifted = logits - np.where(np.isneginf(peak), 0, peak)
    total = np.exp(shifted).sum(-1, keepdims=True)
    return shifted - np.log(np.where(total == 0, 1, total))


def _softmax_condition(log_probabilities):
    # An exponential amplifies its argument's rounding, until it underflows even in float64.
    return 2 + min(_largest_finite(log_probabilities), 750)


def _softmax_grad(weights, out_grad):
    out_grad = np.where(weights == 0, 0, out_grad)
    products = weights * out_grad
    terms = abs(products) + weights * _root_sum_of_squares(products, -1)
    return products - weights * products.sum(-1, keepdims=True), terms


def _softmax(log, x, out_grad, axis=-1, where=True, dtype=None):
    shape = x.shape
    axes = np.atleast_1d(range(x.ndim) if axis is None or not shape else axis).astype(int)
    last = range(-len(axes), 0)
    moved = np.moveaxis(x, axes, last).shape
    leading = moved[: x.ndim - len(axes)]

    def as_rows(array):
        array = np.moveaxis(np.broadcast_to(array, shape), axes, last)
        return np.ascontiguousarray(array).reshape(*leading, int(np.prod(moved[len(leading) :])))

    mask, out_grad = as_rows(where), as_rows(_float64(out_grad))
    logs = _log_probabilities(np.where(mask, as_rows(_float64(x)), -np.inf))
    weights = np.exp(logs)
    results = {"out": (weights, weights), "x_grad": _softmax_grad(weights, out_grad)}
    if log:
        out_grad = np.where(mask & weights.any(-1, keepdims=True), out_grad, 0)
        grad = out_grad - weights * out_grad.sum(-1, keepdims=True)
        terms = abs(out_grad) + weights * _root_sum_of_squares(out_grad, -1)
        results = {"out": (logs, np.ones_like(logs)), "x_grad": (grad, terms)}
    for name, pair in results.items():
        results[name] = [np.moveaxis(array.reshape(moved), last, axes) for array in pair]
    return _exact(results, _softmax_condition(logs))


def softmax(**arguments):
    return _softmax(False, **arguments)


def log_softmax(**arguments):
    return _softmax(True, **arguments)


def attention_softmax(
    scores,
    out_grad,
    bias=None,
    mask=True,
    scale=1.0,
    is_causal=False,
    local_window_size=None,
    query_offset=0,
    alibi_slopes=None,
):
    queries, keys = scores.shape[-2:]
    position = np.arange(queries)[:, None] + _float64(query_offset)[..., None, None, None]
    behind = position - np.arange(keys)
    visible = mask & ((behind >= 0) | (not is_causal))
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        visible = visible & (-right <= behind) & (behind <= left)
    scores = np.where(visible, _float64(scores), 0)
    slopes = _float64(alibi_slopes, 0)[..., None, None]
    parts = _float64(scale) * scores, _float64(bias, 0), -slopes * abs(behind)
    logs = _log_probabilities(np.where(visible, sum(parts), -np.inf))
    weights = np.exp(logs)
    grad, terms = _softmax_grad(weights, _float64(out_grad))

    results = {
        "out": (weights, weights),
        "scores_grad": (grad * _float64(scale), terms * abs(_float64(scale))),
    }
    if bias is not None:
        results["bias_grad"] = _summed_to(bias, grad, terms)
    # A row's terms share the error of its one sum, so they add up in full.
    if isinstance(scale, np.ndarray):
        rows = (grad * scores).sum(-1), abs(terms * scores).sum(-1)
        results["scale_grad"] = _summed_to(scale, *rows)
    if alibi_slopes is not None:
        rows = -(grad * abs(behind)).sum(-1), abs(terms * behind).sum(-1)
        results["alibi_slopes_grad"] = [x[:, 0] for x in _summed_to(slopes[..., 0], *rows)]
    return _exact(results, _softmax_condition(logs) + sum(map(_largest_finite, parts)))


def cross_entropy(
    logits, labels, out_grad, ignore_index=-100, label_smoothing=0.0, z_loss=0.0, softcap=None
):
    classes, labels = logits.shape[-1], np.asarray(labels)[..., None]
    ignored = labels == ignore_index
    logits = np.where(ignored, 0, _float64(logits))
    exists, slope = ~np.isneginf(logits), 1.0
    if softcap is not None:
        slope = np.cosh(np.clip(logits / softcap, -350, 350)) ** -2.0 * exists
        logits = np.where(exists, softcap * np.tanh(logits / softcap), -np.inf)
    bad = (labels < 0) | (labels >= classes) | ~np.isfinite(logits.max(-1, keepdims=True))
    logits, slope, exists = np.where(bad, 0, logits), np.where(bad, 1, slope), exists | bad
    logs = _log_probabilities(logits)
    log_total = logits.max(-1, keepdims=True) - logs.max(-1, keepdims=True)
    target = (1 - label_smoothing) * (np.arange(classes) == labels)
    target = target + label_smoothing * exists / exists.sum(-1, keepdims=True)

    loss = -(target * np.where(target == 0, 0, logs)).sum(-1, keepdims=True) + z_loss * log_total**2
    predicted = np.exp(logs) * (1 + 2 * z_loss * log_total)
    factor = np.where(ignored, 0, np.where(bad, np.nan, 1))
    out_grad = _float64(out_grad)[..., None]
    out_grad = np.where(ignored | (out_grad == 0), 0, factor * out_grad)
    results = {
        "out": ((loss * factor)[..., 0], 1.0),
        "logits_grad": (
            (predicted - target) * slope * out_grad,
            (abs(predicted) + target) * abs(out_grad),
        ),
    }
    return _exact(results, _softmax_condition(logs) + _largest_finite(logits))


def linear_cross_entropy(
    x, weight, labels, out_grad, bias=None, token_weights=None, reduction="mean", **options
):
    options = {name: x for name, x in options.items() if name not in ("chunk_size", "precision")}
    counted = np.asarray(labels) != options.get("ignore_index", -100)
    shares = np.where(counted, _float64(token_weights, 1), 0)
    divisor = (abs(shares).sum() or np.inf) if reduction == "mean" else 1
    x, weight, out_grad = _float64(x), _float64(weight), _float64(out_grad)
    finite = np.isfinite(x).all(-1, keepdims=True)
    x = np.where(counted[..., None] & finite, x, 0)
    logits = np.where(finite, x @ weight.T + _float64(bias, 0), np.nan)
    pulls = np.where(shares == 0, 0, out_grad * shares / divisor)
    each = cross_entropy(logits, labels, pulls, **options)

    # Rounding a logit changes its probability in proportion to the logit's size.
    size = 1 + _largest_finite(logits)
    loss, (grad, terms, condition) = each["out"].value, each["logits_grad"]
    loss = np.where((shares == 0) & ~np.isfinite(loss), 0, loss)
    out = loss * shares / divisor, size * abs(shares) / divisor
    if reduction != "none":
        out = out[0].sum(), out[1].sum()
    pulled = np.where(out_grad == 0, 0, loss)
    if reduction == "mean":
        pulled = (loss - np.where(shares < 0, -1, 1) * out[0]) * counted
    tokens, squares = list(range(x.ndim - 1)), np.square(size * terms)
    results = {
        "out": out,
        "x_grad": (grad @ weight, np.sqrt(squares @ np.square(weight))),
        "weight_grad": (
            np.tensordot(grad, x, (tokens, tokens)),
            np.sqrt(np.tensordot(squares, np.square(x), (tokens, tokens))),
        ),
        "bias_grad": (grad.sum(tuple(tokens)), np.sqrt(squares.sum(tuple(tokens)))),
        "token_weights_grad": (
            out_grad * pulled / divisor,
            abs(out_grad) * (size + np.where(out_grad == 0, 0, loss)) / divisor,
        ),
    }
    return _exact(results, condition)
