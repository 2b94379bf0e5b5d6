"""The `attention_fn`s, inside Flax's modules and against Flax's own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxkern as jk
from lowering import custom_calls, lower

BATCH, LENGTH, HEADS, WIDTH = 2, 9, 2, 32
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(BATCH, LENGTH, WIDTH)).astype(np.float32)
QKV = np.random.default_rng(1).normal(size=(3, BATCH, LENGTH, HEADS, 16)).astype(np.float32)
# Flax's masks are floats, and anything but 0 lets a key through.
CAUSAL_MASK = 0.5 * np.tri(LENGTH, dtype=np.float32)[None, None]

both = pytest.mark.parametrize("api", ["nnx", "linen"])


def ours(api, **options):
    return functools.partial(getattr(jk, api).attention_fn, **options)


def flax_own(api):
    return {"nnx": nnx, "linen": linen}[api].dot_product_attention


def run_module(api, attention_fn, *, sow_weights=False, mask=None, **settings):
    """The output of Flax's module, its gradient for the input, and whatever it sowed."""
    settings |= {"num_heads": HEADS, "attention_fn": attention_fn, "decode": False}

    def apply(x):
        if api == "nnx":
            module = nnx.MultiHeadAttention(in_features=WIDTH, rngs=nnx.Rngs(0), **settings)
            if not sow_weights:
                return module(x, mask=mask), []
            return nnx.capture(module, nnx.Intermediate)(x, mask=mask, sow_weights=True)
        module = linen.MultiHeadDotProductAttention(**settings)
        return module.apply(
            module.init(KEY, X),
            x,
            mask=mask,
            sow_weights=sow_weights,
            mutable="intermediates",
            rngs={"dropout": KEY},
        )

    @jax.jit
    def run(x):
        output, pullback, sown = jax.vjp(apply, x, has_aux=True)
        return [output, *pullback(x.astype(output.dtype)), *jax.tree.leaves(sown)]

    return run(X)


def assert_same(actual, expected):
    """Equal shapes and dtypes, and a relative L2 distance that rounding explains."""
    epsilon = float(jnp.finfo(expected[0].dtype).eps)
    for a, e in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert np.linalg.norm(a - e) <= 4 * epsilon * np.linalg.norm(e)


@pytest.mark.host
@both
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mask": CAUSAL_MASK},
        {"mask": CAUSAL_MASK, "sow_weights": True},
        {"dropout_rate": 0.5, "deterministic": True},
        {"precision": "highest"},
    ],
    ids=" ".join,
)
def test_a_module_matches_flax(api, settings):
    expected = run_module(api, flax_own(api), **settings)
    assert len(expected) == 2 + ("sow_weights" in settings)
    assert_same(run_module(api, ours(api), **settings), expected)


@both
@pytest.mark.parametrize("settings", [{}, {"mask": CAUSAL_MASK}], ids=" ".join)
def test_a_bfloat16_module_matches_flax_on_the_kernels(api, settings, implementation):
    settings = settings | {"dtype": jnp.bfloat16}
    actual = run_module(api, ours(api, implementation=implementation), **settings)
    assert_same(actual, run_module(api, flax_own(api), **settings))


@pytest.mark.host
@pytest.mark.usefixtures("extension")
@both
@pytest.mark.parametrize(
    "settings",
    [{}, {"mask": CAUSAL_MASK}, {"dropout_rate": 0.5, "deterministic": False}],
    ids=" ".join,
)
def test_flax_defaults_never_fall_back(api, settings):
    text = lower(lambda: run_module(api, ours(api), **settings))
    assert custom_calls(text) == ["jaxkern_attention_forward", "jaxkern_attention_backward"]


@both
def test_is_causal_matches_a_causal_mask(api, implementation):
    qkv = QKV.astype(jnp.bfloat16)
    actual = ours(api)(*qkv, is_causal=True, implementation=implementation)
    assert_same([actual], [flax_own(api)(*qkv, mask=CAUSAL_MASK)])


@pytest.mark.host
@both
def test_mixed_dtypes_are_promoted_and_the_bias_is_added(api):
    query, key, value = QKV
    bias = np.random.default_rng(2).normal(size=(1, HEADS, LENGTH, LENGTH)).astype(np.float32)
    arguments = (query.astype(jnp.bfloat16), key, value.astype(jnp.float16), bias)
    assert_same([ours(api)(*arguments)], [flax_own(api)(*arguments)])
    assert ours(api)(*arguments, dtype=jnp.float16).dtype == jnp.float16


@both
@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_follows_flax_arguments(api, broadcast):
    dropout = {"dropout_rate": 0.5, "dropout_rng": KEY, "broadcast_dropout": broadcast}
    actual = ours(api)(*QKV, **dropout)
    np.testing.assert_array_equal(actual, jk.dot_product_attention(*QKV, **dropout))
    assert not np.allclose(actual, ours(api)(*QKV))


@both
def test_a_module_in_training_drops(api):
    kept, _ = run_module(api, ours(api))
    dropped, _ = run_module(api, ours(api), dropout_rate=0.5, deterministic=False)
    assert not np.allclose(kept, dropped, atol=0.01)


@both
def test_dropout_without_a_key_is_refused(api):
    with pytest.raises(ValueError, match="dropout_rng"):
        ours(api)(*QKV, dropout_rate=0.5)


@both
def test_an_unknown_argument_is_refused(api):
    with pytest.raises(TypeError, match="input_positions"):
        ours(api)(*QKV, input_positions=np.arange(LENGTH))


@pytest.mark.host
def test_linen_runs_custom_products_in_flax():
    def doubled(*operands):
        return 2 * jnp.einsum(*operands)

    products = {"qk_attn_weights_einsum": doubled, "attn_weights_value_einsum": doubled}
    mask = np.arange(LENGTH) != 3
    expected = linen.dot_product_attention(*QKV, mask=CAUSAL_MASK * mask, **products)
    assert_same([jk.linen.attention_fn(*QKV, mask=mask, is_causal=True, **products)], [expected])
    with pytest.raises(ValueError, match=r"attn_weights_value_einsum.*takes no softcap"):
        jk.linen.attention_fn(*QKV, softcap=5.0, **products)


@pytest.mark.host
def test_nnx_decodes_grouped_heads_as_its_causal_pass_does():
    module = nnx.MultiHeadAttention(
        4, WIDTH, num_kv_heads=2, attention_fn=jk.nnx.attention_fn, rngs=nnx.Rngs(0)
    )
    expected = module(X, is_causal=True, decode=False)
    module.init_cache(X.shape)
    steps = [module(X[:, i : i + 1], decode=True) for i in range(LENGTH)]
    assert_same([jnp.concatenate(steps, axis=1)], [expected])


def test_parameter_passed_as_it_is_stays_on_its_device():
    device = jax.devices("cpu")[1]
    scale = nnx.Param(jax.device_put(np.full(4, 3, np.float32), device))
    out = jk.rms_norm(np.ones(4, np.float32), scale, epsilon=0)
    assert out.devices() == {device}
    np.testing.assert_allclose(out, 3, rtol=1e-6)
