"""Gradients on inputs like real activations, held to a share of their own size.

The bounds elsewhere follow the size of a gradient's terms, and miss it when those fail to cancel.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attention_trial
import jaxkern as jk
import ring_trial
from attention_activations import like_activations, relative_errors
from attention_options import EVERY_OPTION, with_options
from attention_trial import both_passes, exact, inputs
from kernel_paths import WITHOUT_GRAPHS, for_kernels

pytestmark = pytest.mark.usefixtures("kernel_path")

SHARED_OFFSET_BOUND, PEAKED_BOUND = 0.01, 0.006
_CHANGE_THE_SUM = ("sinks", "dropout", "softcap")


@pytest.fixture(params=["default", "xla"])
def run(request, implementation):
    """The kernels or the reference's backward pass, and JAX's derivative of its forward pass."""
    choice = implementation if request.param == "default" else "xla"
    settings = WITHOUT_GRAPHS if implementation else None

    def run(arrays, **options):
        program = jax.jit(
            lambda x: both_passes(x, implementation=choice, **options), compiler_options=settings
        )
        return jax.device_get(program(arrays))

    return run


def errors(run, arrays, **options):
    return relative_errors(run(arrays, **options), exact(arrays, **options))


def offset_inputs(T=256, **sizes):
    return like_activations(inputs(T, **{"batch": (1,)} | sizes), "offsets")


@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["offsets", "outliers"])
@pytest.mark.parametrize(
    ("D", "K"), [(64, 2), *for_kernels((90, 1), (128, 2), (192, 2), (256, 1), (512, 1))]
)
def test_what_the_keys_share_cancels(run, kind, D, K):
    arrays = like_activations(inputs(256, K=K, D=D, batch=(1,)), kind)
    assert errors(run, arrays, is_causal=True)["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.parametrize(
    "name", [*_CHANGE_THE_SUM, *for_kernels(*(x for x in EVERY_OPTION if x not in _CHANGE_THE_SUM))]
)
def test_offset_keys_beside_each_option(run, name):
    arrays, options = with_options(offset_inputs(200, batch=(2,)), [name])
    # Or else these add a gradient along the offset, behind which an error could hide.
    arrays["residual_grad"] *= 0.1
    if name == "softcap":
        options["softcap"] = 300.0
    assert errors(run, arrays, **options)["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.parametrize("reproducible", [False, *for_kernels(True)])
@pytest.mark.parametrize("D", [64, *for_kernels(128, 256, 512)])
@pytest.mark.parametrize("softcap", [50.0, *for_kernels(1e4)])
def test_offset_keys_under_a_soft_cap(run, softcap, D, reproducible):
    arrays = offset_inputs(D=D)
    found = errors(run, arrays, is_causal=True, softcap=softcap, reproducible=reproducible)
    assert found["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.parametrize("D", [64, *for_kernels(128)])
def test_offset_keys_beside_a_sink_of_modest_weight(run, D):
    arrays = offset_inputs(D=D)
    # With queries across the offset, the scores stay near the sink.
    shared = arrays["key"].astype(float).mean(1, keepdims=True)
    query = arrays["query"].astype(float)
    query -= shared * (query * shared).sum(-1, keepdims=True) / (shared**2).sum(-1, keepdims=True)
    arrays |= {"query": query.astype(jnp.bfloat16), "sinks": np.float32([-2, 1])}
    assert errors(run, arrays)["query_grad"] < SHARED_OFFSET_BOUND


def test_offset_keys_in_float16_and_float32(run):
    for dtype, bound in ((jnp.float16, 0.00125), (jnp.float32, 1e-4)):
        found = errors(run, offset_inputs(dtype=dtype), is_causal=True, precision="highest")
        assert found["query_grad"] < bound


@pytest.mark.gpu
def test_offset_keys_with_split_sums(run):
    # One key head and few keys divide each tile's queries among several blocks.
    arrays = offset_inputs(1024, S=130, H=4, K=1)
    assert errors(run, arrays)["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("filler", [0, 1e30])
@pytest.mark.parametrize("how", ["mask", "bias", "segments", "causal", "no cotangent"])
def test_hidden_keys_are_not_typical(run, how, filler):
    arrays, live = offset_inputs(48, S=300, batch=(2,)), np.arange(300) < 60
    options = {}
    if how == "mask":
        arrays["mask"] = live
    elif how == "bias":
        arrays["bias"] = np.where(live, 0, -np.inf).astype(np.float32)
    elif how == "segments":
        arrays["segment_ids"] = np.ones((2, 48), np.int32), np.tile(live, (2, 1)).astype(np.int32)
    else:
        options["is_causal"] = True
    if how == "no cotangent":
        arrays, filler = offset_inputs(300, batch=(2,)), min(filler, 1e3)
        arrays["out_grad"][:, ~live] = 0
    arrays["key"][:, ~live] = filler
    assert errors(run, arrays, **options)["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.gpu
def test_keys_that_get_next_to_no_weight_are_not_typical(run):
    arrays = offset_inputs(48, S=900)
    arrays["key"][:, 300:] = 0
    # Each query leans towards the offset, and so away from the other keys.
    shared = arrays["key"][:, :300].astype(float).mean(1, keepdims=True)
    query = arrays["query"].astype(float)
    query += (
        shared
        * (200 - (query * shared).sum(-1, keepdims=True))
        / (shared**2).sum(-1, keepdims=True)
    )
    arrays["query"] = query.astype(jnp.bfloat16)
    assert errors(run, arrays)["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.gpu
def test_one_huge_key_spoils_no_query_that_cannot_see_it(run):
    arrays = offset_inputs()
    arrays["key"][:, 128] *= 1000
    actual, oracle = run(arrays, is_causal=True), exact(arrays, is_causal=True)
    before = np.s_[:, :128]
    found = relative_errors(
        {"query_grad": actual["query_grad"][before]},
        {"query_grad": oracle["query_grad"].take(before)},
    )
    assert found["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.parametrize("size", [30, 1000])
@pytest.mark.parametrize("how", ["ring", *for_kernels("causal", "segments", "mask", "bias")])
def test_offset_of_other_keys_spoils_no_query(implementation, how, size):
    arrays, is_later = inputs(256, batch=(1,)), np.arange(256) >= 75
    arrays["key"][:, is_later] += (size * arrays["key"][:, :1]).astype(jnp.bfloat16)
    same = is_later[:, None] == is_later
    arrays |= {
        "causal": {},
        "mask": {"mask": same},
        "bias": {"bias": np.where(same, 0, -1e9).astype(np.float32)},
    }.get(how, {"segment_ids": is_later[None].astype(np.int32)})
    attend = (
        functools.partial(ring_trial.run_under_vmap, 4) if how == "ring" else attention_trial.run
    )
    actual = attend(arrays, is_causal=True, implementation=implementation)["query_grad"]
    oracle = exact(arrays, is_causal=True)["query_grad"]
    for rows in (
        np.s_[:, :64],
        np.s_[:, 64:75],
        *([] if how == "causal" else [np.s_[:, 75:]] * (size == 30)),
    ):
        error = np.linalg.norm(actual[rows].astype(float) - oracle.value[rows])
        assert error < SHARED_OFFSET_BOUND * np.linalg.norm(oracle.value[rows])


def test_offset_keys_in_a_packed_projection(run):
    arrays = offset_inputs(batch=(2,))

    def packed(query, key, value, **options):
        qkv = jnp.stack([query, key, value], -2).swapaxes(0, 1).reshape(256, 2, -1)
        out, residual = jk.interleaved.self_attention(qkv, heads=2, **options)
        return out.swapaxes(0, 1).reshape(query.shape), residual

    assert errors(run, arrays, function=packed, is_causal=True)["query_grad"] < SHARED_OFFSET_BOUND


@pytest.mark.optimized
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("D", [128, *for_kernels(64, 512)])
def test_peaked_rows(run, D, has_bias):
    arrays = like_activations(inputs(256, D=D, batch=(1,)), "peaked")
    if has_bias:
        arrays["bias"] = (
            np.random.default_rng(2).standard_normal((2, 256, 256)).astype(jnp.bfloat16)
        )
    # At the default scale, 512 features would leave the other keys less than float32 resolves.
    scale = min(D, 128) ** 0.5 / D
    assert max(errors(run, arrays, is_causal=True, scale=scale).values()) < PEAKED_BOUND


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_dominant_key_keeps_its_gradient(run, dtype):
    zeros = np.zeros((1, 2, 1, 8), dtype)
    arrays = {"query": zeros[:, :1], "key": zeros, "value": zeros.copy()}
    arrays["value"][:, 0] = 1
    arrays |= {"bias": np.array([7, 0], dtype), "out_grad": np.full((1, 1, 1, 8), 1.0003, dtype)}
    expected = 8 * np.exp(-7) / (1 + np.exp(-7)) ** 2
    actual = run(arrays)["bias_grad"].astype(float)
    np.testing.assert_allclose(actual, [expected, -expected], rtol=0.01)


@pytest.mark.parametrize("choice", ["default", "xla"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("offsets", {}),
        ("offsets", {"is_causal": True}),
        ("offsets", {"softcap": 1e3, "local_window_size": 70}),
        ("peaked", {"is_causal": True}),
    ],
    ids=str,
)
def test_ring(implementation, choice, kind, options):
    arrays = like_activations(inputs(256, H=4, K=2, batch=(1,)), kind)
    choice = implementation if choice == "default" else choice
    actual = ring_trial.run_under_vmap(4, arrays, implementation=choice, **options)
    found = relative_errors(actual, exact(arrays, **options))
    assert found["query_grad"] < SHARED_OFFSET_BOUND
    assert kind != "peaked" or max(found.values()) < PEAKED_BOUND
