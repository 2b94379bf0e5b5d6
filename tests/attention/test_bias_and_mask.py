"""Biases and masks of every broadcast shape in the 16-bit kernels, against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_options import BROADCASTS, broadcast_shape
from attention_trial import assert_results, both_passes, check, exact, inputs, run, run_on_cpu
from rounding import MULTIPLE

pytestmark = pytest.mark.usefixtures("kernel_path")

gpu = pytest.mark.gpu
HEAD_SIZES = (64, 128, 256)


def normal(shape, dtype):
    return np.random.default_rng(3).standard_normal(shape).astype(dtype)


@gpu
@pytest.mark.parametrize(
    ("axes", "is_wide", "D"),
    [
        pytest.param(axes, is_wide, D, id=f"{axes}-{'f32' if is_wide else 'narrow'}-D{D}")
        for i, axes in enumerate(BROADCASTS)
        # Only a bias with a row for each query and a column for each key has kernels by its type.
        for is_wide in ((False, True) if axes.endswith("TS") else [i.bit_count() % 2 == 1])
        for D in [HEAD_SIZES[(i + is_wide) % 3]]
    ],
)
def test_bias_shape(implementation, axes, is_wide, D):
    dtype = jnp.float16 if axes.count("1") % 2 else jnp.bfloat16
    arrays = inputs(200, 203, 4, 2, D, dtype=dtype)
    # Without this cotangent, a bias that is constant along the keys has a gradient of zero.
    arrays["residual_grad"] = normal(arrays["query"].shape[:-1], np.float32)
    arrays["bias"] = normal(broadcast_shape(axes, arrays), np.float32 if is_wide else dtype)
    check(arrays, implementation, is_causal=D == 128)


@gpu
@pytest.mark.parametrize(("T", "S"), [(1, 1), (1, 300), (300, 1), (5, 7), (128, 64), (129, 65)])
def test_bias_at_small_and_edge_lengths(implementation, T, S):
    check(inputs(T, S) | {"bias": normal((2, T, S), jnp.bfloat16)}, implementation)


@gpu
@pytest.mark.parametrize("axes", ["1HTS", "11TS", "B11S"])
def test_bias_gradient_summed_in_many_parts(implementation, axes):
    arrays = inputs(140, 136, 3, batch=(23,))
    check(arrays | {"bias": normal(broadcast_shape(axes, arrays), jnp.bfloat16)}, implementation)


@gpu
@pytest.mark.parametrize(
    ("axes", "D", "dtype"), [("1HTS", 64, jnp.bfloat16), ("BHTS", 72, jnp.float16)]
)
def test_bias_with_more_tiles_than_multiprocessors(implementation, axes, D, dtype):
    # Each batch entry hides other tiles, and some tiles are hidden from all.
    arrays = inputs(520, 650, 8, 8, D, batch=(4,), dtype=dtype)
    arrays["bias"] = normal(broadcast_shape(axes, arrays), dtype)
    arrays["query_offset"] = np.array([0, 200, -300, 60], np.int32)
    arrays["query_seq_lengths"] = np.array([520, 390, 513, 1], np.int32)
    arrays["key_value_seq_lengths"] = np.array([333, 650, 128, 600], np.int32)
    check(arrays, implementation, is_causal=True)


@gpu
def test_bias_and_mask_that_alternate_over_batch_axes(implementation):
    arrays = inputs(70, 75, 3, batch=(2, 3, 2, 2))
    arrays["bias"] = normal((2, 1, 2, 1, 3, 70, 75), np.float32)
    arrays["mask"] = normal((1, 3, 1, 2, 1, 70, 75), np.float32) > -0.5
    check(arrays, implementation)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(jnp.bfloat16, marks=gpu)])
def test_vmap_keeps_the_gradients_of_a_shared_bias_apart(implementation, dtype):
    arrays, bias = inputs(70, 75, batch=(3, 2)), normal((2, 70, 75), dtype)
    mapped = jax.vmap(lambda x: both_passes(x | {"bias": bias}, implementation=implementation))
    actual = jax.device_get(jax.jit(mapped)(arrays))
    arrays["bias"] = np.broadcast_to(bias, (3, 1, *bias.shape))
    actual["bias_grad"] = actual["bias_grad"][:, None]
    assert_results(actual, run_on_cpu(arrays), exact(arrays), jnp.bfloat16)


@pytest.mark.parametrize(
    ("huge", "dtype", "D"),
    [
        pytest.param(-1e9, np.float32, 64, id="-1e9-f32-D64"),
        pytest.param(-1e9, jnp.bfloat16, 128, id="-1e9-bf16-D128", marks=gpu),
        pytest.param(1e30, np.float32, 128, id="1e30-f32-D128", marks=gpu),
        pytest.param(jnp.finfo(np.float32).min, np.float32, 256, id="min-f32-D256", marks=gpu),
        pytest.param(jnp.finfo(jnp.bfloat16).min, jnp.bfloat16, 64, id="min-bf16-D64", marks=gpu),
    ],
)
def test_huge_finite_bias_on_whole_rows(implementation, huge, dtype, D):
    # As an additive padding mask has it: the last queries are far from all keys, the others from
    # the first keys, which fill a tile.
    arrays, real = inputs(200, 300, D=D), 150
    sign = np.zeros((200, 300))
    sign[:, :140], sign[real:] = -1, np.sign(float(huge))
    bias = (abs(float(huge)) * sign).astype(dtype)
    actual = run(arrays | {"bias": bias}, implementation=implementation)
    reference = run_on_cpu(arrays | {"bias": bias})

    # In float32 such a bias swallows the scores, as -1e30 does in float64, and amplifies no error.
    condition = exact(arrays)["out"].condition
    oracle = exact(arrays | {"bias": 1e30 * sign})
    oracle = {name: x._replace(condition=condition) for name, x in oracle.items()}
    swallowed = actual["residual"][:, real:]
    np.testing.assert_allclose(swallowed, float(bias[-1, 0]), MULTIPLE * np.finfo(np.float32).eps)
    oracle["residual"] = oracle["residual"].take(np.s_[:, :real])
    for results in (actual, reference):
        results["residual"] = results["residual"][:, :real]
    assert_results(actual, reference, oracle, jnp.bfloat16)


@gpu
@pytest.mark.parametrize("D", HEAD_SIZES, ids="D{}".format)
def test_infinite_bias_on_whole_rows_and_tiles(implementation, D):
    bias = normal((2, 1, 260, 300), jnp.bfloat16)
    bias[0, :, :, :200] = bias[1, :, 100:] = bias[:, :, 7] = -np.inf
    results = check(inputs(260, 300, D=D) | {"bias": bias}, implementation)
    assert not results["bias_grad"][np.isinf(bias)].any()


@gpu
@pytest.mark.parametrize(
    ("axes", "D"),
    # This half of the shapes has every combination for any three axes.
    [(axes, HEAD_SIZES[i % 3]) for i, axes in enumerate(BROADCASTS) if i.bit_count() % 2 == 0],
)
def test_mask_shape(implementation, axes, D):
    arrays = inputs(200, 203, 6, 2, D)
    mask = normal(broadcast_shape(axes, arrays), np.float32) > -0.5
    check(arrays | {"mask": mask}, implementation)


def tile_patterns(T, S):
    """Masks whose tiles are empty, full, mixed, or one element away from empty or full."""
    i, j = np.ogrid[:T, :S]
    lone = (i % 191 == 127) & (j % 193 == 128) | (i == T - 1) & (j == S - 1)
    patterns = [
        j <= i,
        j > i + 100,
        i // 150 == j // 150,
        (i // 128 + j // 128) % 2 == 0,
        (i // 64 + j // 192) % 3 == 0,
        (j < 4) | (abs(i - j) < 40),
        lone,
        ~lone,
        (i >= 200) & (j >= 384),
        np.zeros((T, S), bool),
        np.ones((T, S), bool),
        (i + j) % 2 == 0,
    ]
    return np.stack(patterns)


@pytest.mark.parametrize(
    ("over", "D", "is_causal"),
    [
        pytest.param(over, D, (D == 128) == (over == "batch"), marks=gpu if i or D > 64 else ())
        for i, over in enumerate(["batch", "grouped_heads"])
        for D in HEAD_SIZES
    ],
)
def test_mask_with_empty_full_and_mixed_tiles(implementation, over, D, is_causal):
    T, S = (400, 512) if is_causal else (400, 461)
    masks = tile_patterns(T, S)
    if over == "batch":
        arrays = inputs(T, S, 1, D=D, batch=(len(masks),)) | {"mask": masks[:, None]}
    else:
        arrays = inputs(T, S, len(masks), 3, D, batch=(1,)) | {"mask": masks}
    check(arrays, implementation, is_causal=is_causal)


@gpu
@pytest.mark.parametrize(
    ("over", "D", "axes", "dtype"),
    [
        ("batch", 64, "11TS", jnp.bfloat16),
        ("heads", 64, "11TS", jnp.bfloat16),
        ("heads", 128, "BHTS", jnp.bfloat16),
        ("batch", 64, "1H1S", np.float32),
    ],
)
def test_bias_gradient_under_empty_full_and_mixed_tiles(implementation, over, D, axes, dtype):
    masks = tile_patterns(400, 461)
    if over == "batch":
        arrays = inputs(400, 461, 1, D=D, batch=(len(masks),)) | {"mask": masks[:, None]}
    else:
        arrays = inputs(400, 461, len(masks), 3, D, batch=(1,)) | {"mask": masks}
    arrays["bias"] = normal(broadcast_shape(axes, arrays), dtype)
    # The band of the last queries then starts past the first block.
    check(arrays, implementation, local_window_size=(200, 461))
