"""Caches of float8_e4m3fn: what a slot holds, and attention over it."""

import jax
import numpy as np
import pytest

import jaxkern as jk
from cache_stand_in import through_adapter
from cache_trial import DTYPES, FP8, assert_same_bits, call, check_decode, decode, problem
from kernel_paths import for_kernels
from rounding import assert_same

BF16, F16, F32 = DTYPES
SCALES = {"key_scale": np.float32([0.7, 1.3]), "value_scale": np.float32([3, 0.01])}
EVERY_BYTE = np.arange(256, dtype=np.uint8).view(FP8)


@pytest.mark.parametrize(("dtype", "D"), [(F32, 8), (BF16, 4), (F16, 3)])
@pytest.mark.parametrize("writer", ["append_kv", "cached_attention"])
def test_a_slot_holds_the_nearest_number_that_fits(implementation, writer, dtype, D):
    exact = np.sort(EVERY_BYTE.astype(F32))[:-2]
    ties = (exact[1:] + exact[:-1]) / 2
    near = [np.nextafter(ties, side) for side in (-np.inf, np.inf)]
    values = np.concatenate([exact, ties, 7 * ties, *near, [465, -6e4, np.inf, -np.inf]]).astype(
        dtype
    )
    rows = np.broadcast_to(values[None, :, None, None], (1, len(values), 2, D))
    cache, scales = np.zeros(rows.shape, FP8), np.float32([1, 7])
    arguments = {"key_cache": cache, "value_cache": cache, "past_lengths": 0}
    arguments |= {"key_scale": scales, "value_scale": np.float32(4)}
    if writer == "append_kv":
        caches = call(jk.append_kv, implementation, arguments | {"key": rows, "value": rows})
    else:
        arguments["qkv"] = np.tile(rows, (3, 1)).reshape(1, len(values), -1)
        _, *caches = call(
            jk.inference.cached_attention,
            implementation,
            arguments | {"new_lengths": len(values)},
            heads=2,
        )
    for actual, scale in zip(caches, (scales[:, None], 4), strict=True):
        expected = (rows.astype(F32) / scale).clip(-448, 448).astype(FP8)
        np.testing.assert_array_equal(actual.astype(F32), expected.astype(F32))


def test_nan_is_not_saturated_away(implementation):
    rows, cache = np.full((1, 1, 1, 4), np.nan, BF16), np.zeros((1, 1, 1, 4), FP8)
    keys, _ = jk.append_kv(cache, cache, rows, rows, 0, implementation=implementation)
    assert np.isnan(keys.astype(F32)).all()


@pytest.mark.parametrize(
    ("dtype", "D"),
    [
        (BF16, 128),
        (F32, 24),
        (F16, 21),
        *for_kernels((BF16, 64), (F16, 128), (BF16, 256), (BF16, 72), (F32, 256)),
    ],
)
def test_decode(implementation, dtype, D):
    sizes = {"T": 2, "D": D, "dtype": dtype, "page_size": 16}
    check_decode(implementation, [2, 16, 33, 300], fp8=True, **sizes, **SCALES)


@pytest.mark.parametrize(
    ("dtype", "D"), [(BF16, 128), *for_kernels((F16, 40), (BF16, 256), (F32, 24))]
)
def test_prefill(implementation, kernel_path, dtype, D):
    def run(_, **arguments):
        return through_adapter(implementation, **arguments)

    sizes = {"T": 270, "D": D, "dtype": dtype}
    check_decode("cuda", [270, 400], run, fp8=True, sinks=np.ones(4, F32), **sizes, **SCALES)


@pytest.mark.parametrize("T", [1, 300])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "float32"])
def test_every_byte_is_read_exactly(implementation, kernel_path, dtype, T):
    values = np.broadcast_to(EVERY_BYTE.reshape(1, 1, 2, 128), (1, 1, 2, 128))
    arguments = {"key_cache": np.zeros_like(values), "value_cache": values, "lengths": [1]}
    out, _ = decode(implementation, query=np.ones((1, T, 8, 128), dtype), **arguments)
    np.testing.assert_array_equal(out[0, -1, ::4].astype(F32).ravel(), EVERY_BYTE.astype(F32))


@pytest.mark.parametrize("T", [1, 1100])
def test_the_scales_count_for_one_token_and_for_many(implementation, kernel_path, T):
    keys, values = (
        np.float32(x).reshape(1, 2, 1, 1).repeat(64, 3).astype(FP8) for x in ([0, 1], [0, 2])
    )
    arguments = {"key_cache": keys, "value_cache": values, "key_scale": 0.125, "value_scale": 0.5}
    out, _ = decode(implementation, query=np.ones((1, T, 2, 64), BF16), lengths=[2], **arguments)
    np.testing.assert_allclose(out[0, -1].astype(F32), 0.7311, atol=2**-8)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_queries_outside_the_range_of_float16(implementation, size):
    arguments, _ = problem([40, 90], fp8=True)
    step = 2.0 ** np.round(np.log2(size))
    scaled = {"query": (arguments["query"].astype(F32) * step).astype(BF16), "scale": 0.125 / step}
    assert_same(decode(implementation, **arguments | scaled), decode("xla", **arguments), BF16)


@pytest.mark.host
def test_unused_slots_do_not_reach_the_gradients_of_the_scales():
    dirty, _ = problem([4, 7], fp8=True, dtype=F32)
    clean = dirty | {
        x: np.nan_to_num(dirty[x].astype(F32)).astype(FP8) for x in ("key_cache", "value_cache")
    }
    grad = jax.jit(jax.grad(lambda scales, arrays: jk.decode_attention(**arrays, **scales).sum()))
    assert_same(grad(SCALES, dirty), grad(SCALES, clean), F32)


def cached_step(qkv, sinks=None):
    cache = np.zeros((1, 8, 2, 8), FP8)
    return jk.inference.cached_attention(qkv, cache, cache, 0, heads=2, sinks=sinks)


def two_calls(qkv, frozen=lambda x: x):
    query, key, value = qkv.reshape(1, 6, 3, 2, 8).transpose(2, 0, 1, 3, 4)
    cache = np.zeros((1, 8, 2, 8), FP8)
    caches = jk.append_kv(cache, cache, frozen(key), frozen(value), 0)
    return jk.decode_attention(query, *caches, 6), *caches


QKV = np.random.default_rng(0).standard_normal((1, 6, 48), F32)


@pytest.mark.host
@pytest.mark.parametrize("default", [None, "xla"])
@pytest.mark.parametrize("step", [cached_step, two_calls])
def test_a_gradient_that_would_be_rounded_to_fp8_is_refused(step, default):
    with jk.default_implementation(default), pytest.raises(TypeError, match="write to an fp8"):
        jax.eval_shape(jax.grad(lambda x: jax.jit(step)(x)[0].sum()), QKV)


@pytest.mark.host
def test_gradients_that_pass_through_no_write_remain():
    def of(loss, x):
        return jax.jit(jax.grad(loss, has_aux=True))(x)[0]

    frozen = of(lambda x: (two_calls(x, jax.lax.stop_gradient)[0].sum(), None), QKV)
    assert frozen[..., :16].any()
    assert not frozen[..., 16:].any()
    assert of(lambda x: (cached_step(QKV, x)[0].sum(), None), np.ones(2, F32)).all()
    assert (of(lambda x: (x.sum(), jax.jit(cached_step)(x)[1:]), QKV) == 1).all()


def test_a_latent_cache_is_appended_to_without_values(implementation):
    rows, cache = np.ones((1, 2, 1, 8), BF16), np.zeros((1, 3, 1, 8), FP8)
    keys, values = jk.append_kv(
        cache, None, rows, None, 1, key_scale=0.5, implementation=implementation
    )
    assert values is None
    assert_same_bits(keys, np.float32([0, 2, 2]).repeat(8).reshape(cache.shape).astype(FP8))
