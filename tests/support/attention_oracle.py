"""Attention and its gradients in float64 NumPy, one head at a time. Shares no code with jaxkern."""

import numpy as np

from rounding import Exact


def attention(
    query,
    key,
    value,
    out_grad,
    residual_grad=None,
    *,
    bias=None,
    mask=None,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    query_offset=0,
    segment_ids=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout_rate=0.0,
    keep=True,
):
    """An `Exact` for `out`, `residual` and each gradient. `keep` is the dropout pattern."""
    query, key, value, out_grad = (np.asarray(x, float) for x in (query, key, value, out_grad))
    *batch, queries, heads, head_size = query.shape
    keys, key_heads = key.shape[-3:-1]
    scale = head_size**-0.5 if scale is None else float(scale)
    full = (*batch, heads, queries, keys)
    shapes = {
        "out": out_grad.shape,
        "residual": query.shape[:-1],
        "query_grad": query.shape,
        "key_grad": key.shape,
        "value_grad": value.shape,
        "scale_grad": (),
        "bias_grad": () if bias is None else full,
        "alibi_slopes_grad": (heads,),
        "sinks_grad": (heads,),
    }
    sums, squares = ({x: np.zeros(shape) for x, shape in shapes.items()} for _ in range(2))
    largest_score = 0.0

    def add(name, index, total, squared_terms):
        sums[name][index] += total
        squares[name][index] += squared_terms

    for *b, h in np.ndindex(*batch, heads):
        b = tuple(b)
        rows, columns = (*b, slice(None), h), (*b, slice(None), h // (heads // key_heads))
        q, k, v, do = (
            x.copy() for x in (query[rows], key[columns], value[columns], out_grad[rows])
        )
        dr = np.zeros(queries) if residual_grad is None else residual_grad[rows].astype(float)
        position = np.arange(queries)[:, None] + int(np.broadcast_to(query_offset, batch)[b])
        j = np.arange(keys)

        visible = np.broadcast_to(True if mask is None else mask, full)[(*b, h)].copy()
        if is_causal:
            visible &= j <= position
        if local_window_size is not None:
            left, right = np.broadcast_to(local_window_size, 2)
            visible &= (position - left <= j) & (j <= position + right)
        if query_seq_lengths is not None:
            past = slice(max(int(query_seq_lengths[b]), 0), None)
            visible[past], q[past], do[past] = False, 0, 0
        if key_value_seq_lengths is not None:
            past = slice(max(int(key_value_seq_lengths[b]), 0), None)
            visible[:, past], k[past], v[past] = False, 0, 0
        if segment_ids is not None:
            pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
            visible &= np.equal.outer(pair[0][b], pair[1][b])

        product = q @ k.T
        score, cap_slope = scale * product, 1.0
        if softcap is not None:
            score, cap_slope = softcap * np.tanh(score / softcap), np.cosh(score / softcap) ** -2
        if bias is not None:
            score = score + np.broadcast_to(bias, full)[(*b, h)].astype(float)
        if alibi_slopes is not None:
            score = score - float(alibi_slopes[h]) * abs(position - j)
        score = np.where(visible, score, -np.inf)
        largest_score = max(largest_score, abs(score[score > -np.inf]).max(initial=0))

        sink = -np.inf if sinks is None else float(sinks[h])
        top = score.max(axis=1, initial=sink)
        seen = top > -np.inf
        top[~seen] = 0
        terms = np.exp(score - top[:, None])
        denominator = np.where(seen, terms.sum(axis=1) + np.exp(sink - top), 1)
        p, p_sink = terms / denominator[:, None], np.exp(sink - top) / denominator
        kept = np.broadcast_to(keep, full)[(*b, h)] / (1 - dropout_rate)
        weight = p * kept
        add("out", rows, weight @ v, weight**2 @ v**2)
        add("residual", rows, np.where(seen, top + np.log(denominator), -np.inf), 1)
        add("value_grad", columns, weight.T @ do, weight.T**2 @ do**2)

        dp, dp_squares = kept * (do @ v.T), kept**2 * (do**2 @ v.T**2)
        shared = np.where(seen, dr, 0) - (p * dp).sum(axis=1)
        shared_squares = np.where(seen, dr, 0) ** 2 + (p * dp_squares).sum(axis=1)
        ds, ds_squares = p * (dp + shared[:, None]), p**2 * (dp_squares + shared_squares[:, None])
        if bias is not None:
            add("bias_grad", (*b, h), ds, ds_squares)
        if alibi_slopes is not None:
            gap = abs(position - j)
            add("alibi_slopes_grad", h, -(ds * gap).sum(), (ds_squares * gap**2.0).sum())
        if sinks is not None:
            add("sinks_grad", h, p_sink @ shared, p_sink**2 @ shared_squares)
        ds = ds * cap_slope
        add("scale_grad", (), (ds * product).sum(), (ds_squares * product**2).sum())
        add("query_grad", rows, scale * ds @ k, scale**2 * ds_squares @ k**2)
        add("key_grad", columns, scale * ds.T @ q, scale**2 * ds_squares.T @ q**2)

    if bias is not None:
        padded = (1,) * (len(full) - bias.ndim) + bias.shape
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        for table in (sums, squares):
            table["bias_grad"] = table["bias_grad"].sum(axes).reshape(bias.shape)
    # A rounding error in a score is a relative error in its exponential.
    return {x: Exact(sums[x], np.sqrt(squares[x]), 1 + largest_score) for x in sums}


def dropout_pattern(key_words, batch, heads, queries, keys, rate):
    """The documented hash, `[batch, heads, queries, keys]`, in 64-bit arithmetic."""
    word, golden = 2**32 - 1, 0x9E3779B9

    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B & word
        x = (x ^ x >> 13) * 0xC2B2AE35 & word
        return x ^ x >> 16

    pattern = np.empty((batch, heads, queries, keys), bool)
    for b, h in np.ndindex(batch, heads):
        low = high = golden
        for absorbed in (*map(int, key_words), b, h):
            low = mix(low ^ absorbed) + high & word
            high = mix(high + low & word)
        row = np.array([mix(low + i * golden & word) for i in range(queries)], np.uint64)
        column = np.array([mix(high + j * golden & word) for j in range(keys)], np.uint64)
        bits = np.outer(row | np.uint64(1), column | np.uint64(1)) & np.uint64(word)
        pattern[b, h] = bits >= int(rate * 2**32)
    return pattern
