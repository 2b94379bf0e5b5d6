"""Sequences, the caches that hold them, and a float64 oracle that never sees a cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import attention_oracle
import jaxkern as jk
from rounding import EXACT_ROUNDING, Exact, assert_accurate

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
FP8 = jnp.float8_e4m3fn
STATIC = ("local_window_size", "softcap", "packed", "value_size", "batch_invariant")
# What says how the keys are stored or found, and not what the result is.
PHYSICAL = {"key_cache", "value_cache", "page_table", "key_scale", "value_scale"}
PHYSICAL |= {"packed", "value_size", "batch_invariant"}


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def shuffled_table(rng, batch, capacity, page_size, spare=2):
    """A page table, and the number of pages in its pool."""
    width = -(-capacity // page_size)
    pages = batch * width + spare
    return rng.permutation(pages)[: batch * width].reshape(batch, width).astype(np.int32), pages


def store(sequences, live, page_size=None, seed=0):
    """`key_cache`, `value_cache` and perhaps `page_table`, for dense keys and values.

    Only the slots in each sequence's range are kept. All else is NaN, or no page number.
    """
    batch, capacity = sequences[0].shape[:2]
    if page_size is None:
        table, pages = np.arange(batch)[:, None], batch
    else:
        table, pages = shuffled_table(np.random.default_rng(seed), batch, capacity, page_size)
    size, used = page_size or capacity, np.zeros(table.shape, bool)
    caches = [np.full((pages, size, *x.shape[2:]), np.nan, x.dtype) for x in sequences]
    for b, slots in enumerate(live):
        slots = np.array(slots, int)
        used[b, slots // size] = True
        for cache, dense in zip(caches, sequences, strict=True):
            cache[table[b, slots // size], slots % size] = dense[b, slots]
    stored = {"key_cache": caches[0], "value_cache": caches[1] if caches[1:] else None}
    if page_size is not None:
        stored["page_table"] = np.where(used, table, np.resize([-1, 2**31 - 1, pages], table.shape))
    return stored


def live_slots(lengths, tokens, new_lengths=None, starts=None, local_window_size=None, **_):
    """For each sequence, the slots that some query sees."""
    window = np.inf if local_window_size is None else np.broadcast_to(local_window_size, 2)[0]
    live = []
    for b, length in enumerate(lengths):
        new = tokens if new_lengths is None else new_lengths[b]
        first = max(0, 0 if starts is None else starts[b], length - new - window)
        live.append(range(int(first), length if new else 0))
    return live


def exact(query, key, value, lengths, *, new_lengths=None, starts=None, new_mask=None, **options):
    """An `Exact` for `out` and for `residual`, from dense keys and values."""
    batch, tokens = query.shape[:2]
    new = np.full(batch, tokens) if new_lengths is None else np.asarray(new_lengths)
    first = np.zeros(batch) if starts is None else np.asarray(starts)
    mask = np.arange(key.shape[1]) >= first[:, None, None, None]
    if new_mask is not None:
        mask = mask.repeat(tokens, 2)
        for b, length in enumerate(lengths):
            mask[b, 0, :, length - new[b] : length] &= new_mask[b, :, : new[b]]
            mask[b, 0, :, length:] = False
        if "local_window_size" in options:
            options["local_window_size"] = (options["local_window_size"][0], key.shape[1])
    results = attention_oracle.attention(
        query,
        key,
        value,
        np.zeros((*query.shape[:-1], value.shape[-1])),
        mask=mask,
        is_causal=new_mask is None,
        query_offset=np.asarray(lengths) - new,
        query_seq_lengths=new,
        **options,
    )
    return results["out"], results["residual"]


def call(function, implementation, arguments, **static):
    """Traces all but the static options. Without kernels, keeps every rounding of the source."""
    static |= {name: arguments[name] for name in STATIC if name in arguments}
    if isinstance(arguments.get("scale"), float):
        static["scale"] = arguments["scale"]
    static |= {name: None for name, x in arguments.items() if x is None}
    traced = {name: np.asarray(x) for name, x in arguments.items() if name not in static}
    bound = functools.partial(function, implementation=implementation, **static)
    if implementation == "cuda":
        return jax.device_get(jax.jit(bound)(**traced))
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(bound, compiler_options=EXACT_ROUNDING)(**traced))


def decode(implementation, **arguments):
    return call(jk.decode_attention, implementation, arguments, return_residual=True)


def problem(lengths, *, T=1, H=4, K=2, D=64, dtype=jnp.bfloat16, page_size=None, **options):
    """`decode_attention`'s arguments with dirty caches, and the dense keys and values.

    `E` is the values' head size, and `fp8` chooses such caches. The queries are never packed.
    """
    rng, batch = np.random.default_rng(0), len(lengths)
    capacity, stored_dtype = options.pop("capacity", max(lengths) + 3), dtype
    if options.pop("fp8", False):
        stored_dtype = FP8
    sizes = (D,) if "value_size" in options else (D, options.pop("E", D))
    dense = [normal(rng, (batch, capacity, K, size), stored_dtype) for size in sizes]
    query = normal(rng, (batch, T, H, D), dtype)
    for b, new in enumerate(options.get("new_lengths", ())):
        query[b, new:] = np.nan
    stored = store(dense, live_slots(lengths, T, **options), page_size)
    if stored_dtype == FP8:
        scales = (np.reshape(options.get(f"{x}_scale", 1.0), (-1, 1)) for x in ("key", "value"))
        dense = [x.astype(float) * scale for x, scale in zip(dense, scales, strict=False)]
    if "value_size" in options:
        dense.append(dense[0][..., : options["value_size"]])
    return {"query": query, **stored, "lengths": np.asarray(lengths), **options}, dense


def pack(tokens, new_lengths, padding=0):
    """`[B, T, ...]` as the real tokens in a row, and then so many of NaN."""
    real = tokens[np.arange(tokens.shape[1]) < np.reshape(new_lengths, (-1, 1))]
    return np.concatenate([real, np.full((padding, *real.shape[1:]), np.nan, real.dtype)])


def check_decode(implementation, lengths, run=decode, padding=None, **description):
    """Checks the output and the residual against the oracle, and returns them.

    With a number of tokens of `padding`, the call is packed.
    """
    arguments, dense = problem(lengths, **description)
    query = arguments["query"]
    meaning = {k: x for k, x in arguments.items() if k not in PHYSICAL and k != "query"}
    expected = exact(query, *dense, **meaning)
    if padding is not None:
        arguments |= {"query": pack(query, arguments["new_lengths"], padding), "packed": True}
    reference = decode("xla" if implementation else None, **arguments)
    actual = reference if implementation is None else run(implementation, **arguments)
    assert (actual[0].dtype, actual[1].dtype) == (query.dtype, np.float32)
    own = ...
    if padding is not None:
        is_real = np.arange(query.shape[1]) < np.reshape(arguments["new_lengths"], (-1, 1))
        expected, own = [x.take(is_real) for x in expected], np.s_[: is_real.sum()]
        assert (actual[0][own.stop :] == 0).all()
        assert np.isneginf(actual[1][own.stop :]).all()
    assert_accurate("out", actual[0][own], reference[0][own], expected[0], query.dtype)
    assert_accurate("residual", actual[1][own], reference[1][own], expected[1], np.float32)
    return actual


def turned(x, positions, rotary_dim, frequencies, interleaved):
    """Rotary embeddings as a product of complex numbers, with the size of each element's terms."""
    x, half = np.array(x, float), rotary_dim // 2
    first = 2 * np.arange(half) if interleaved else np.arange(half)
    second = first + (1 if interleaved else half)
    angles = positions[..., None, None] * np.asarray(frequencies, float)
    pairs = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    terms = abs(x)
    x[..., first], x[..., second] = pairs.real, pairs.imag
    terms[..., first] = terms[..., second] = abs(pairs)
    return Exact(x, terms, 1.0)


def appended(cache, rows, past_lengths, new_lengths=None, page_table=None):
    """What `append_kv` must leave, one token at a time."""
    cache, (pages, size) = cache.copy(), cache.shape[:2]
    table = np.arange(pages)[:, None] if page_table is None else page_table
    for b, i in np.ndindex(rows.shape[:2]):
        slot = int(past_lengths[b]) + i
        is_real = new_lengths is None or i < new_lengths[b]
        if is_real and 0 <= slot < table.shape[1] * size and 0 <= table[b, slot // size] < pages:
            cache[table[b, slot // size], slot % size] = rows[b, i]
    return cache


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{expected.dtype.itemsize}"
    np.testing.assert_array_equal(np.asarray(actual).view(bits), np.asarray(expected).view(bits))


def packed(qkv, K, groups):
    """`[B, T, H + 2K, D]` as a projection that has this many groups."""
    parts = np.split(qkv, [-2 * K, -K], 2)
    pieces = np.concatenate([x.reshape(*qkv.shape[:2], groups, -1) for x in parts], -1)
    return pieces.reshape(*qkv.shape[:2], -1)
