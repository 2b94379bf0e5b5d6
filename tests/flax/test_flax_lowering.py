"""What the modules become on a GPU: our custom calls, or plain JAX and a warning."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from flax_trial import (
    ATTENTION,
    CAUSAL_MASK,
    FLAX,
    KEY,
    X,
    apply,
    assert_close,
    both,
    build,
    kinds,
    libraries,
    norms,
    parameters_of,
    run,
    with_gradients,
)
from lowering import custom_calls, lower, parse

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]


def lower_training(api, kind, settings, x=X, **call):
    def step(x):
        module = build(getattr(jk, api), kind, **settings)
        return run(module, parameters_of(module, x), x, **call)

    return lower(step, x)


def passes(name):
    return [f"jaxkern_{name}_forward", f"jaxkern_{name}_backward"]


@both
@norms
@pytest.mark.parametrize(
    "settings", [{}, {"reduction_axes": (1, 2)}, {"use_scale": False}], ids=" ".join
)
def test_a_norm_is_one_kernel_each_way(api, kind, settings):
    text = lower_training(api, kind, settings)
    assert custom_calls(text) == passes("norm")
    assert parse(text, "jaxkern_norm_forward")[0]["centers"] == str(kind == "LayerNorm").lower()


@both
def test_a_bfloat16_norm_moves_bfloat16(api):
    text = lower_training(api, "LayerNorm", {"dtype": jnp.bfloat16}, X.astype(jnp.bfloat16))
    _, operands, results = parse(text, "jaxkern_norm_forward")
    assert operands["x"] == results["out"] == "2x6x32xbf16"


@both
@pytest.mark.parametrize(
    "settings, call",
    [
        ({}, {}),
        ({"dropout_rate": 0.5, "deterministic": False}, {"mask": CAUSAL_MASK}),
        ({"normalize_qk": True, "dtype": jnp.bfloat16, "implementation": "cuda"}, {}),
    ],
    ids=" ".join,
)
def test_attention_reaches_the_kernels(api, settings, call):
    expected = passes("attention") + 2 * passes("norm") * ("normalize_qk" in settings)
    calls = custom_calls(lower_training(api, ATTENTION, settings, **call))
    assert collections.Counter(calls) == collections.Counter(expected)


@both
def test_is_causal_needs_no_mask(api):
    causal = {"is_causal": True}
    settings, call = ({}, causal) if api == "nnx" else (causal, {})
    text = lower_training(api, ATTENTION, settings, **call)
    attributes, operands, _ = parse(text, "jaxkern_attention_forward")
    assert attributes["is_causal"] == "true"
    assert "mask" not in operands


@both
def test_decoding_reaches_the_kernel(api):
    def step(x):
        module = build(getattr(jk, api), ATTENTION, decode=True)
        if api == "linen":
            return module.apply(module.init(KEY, X), x, mutable="cache")
        module.init_cache(X.shape)
        return module(x)

    assert custom_calls(lower(step, X[:, :1])) == ["jaxkern_attention_forward"]


@both
@kinds
def test_xla_runs_no_kernel(api, kind):
    settings = {"implementation": "xla"} | ({"normalize_qk": True} if kind == ATTENTION else {})
    assert custom_calls(lower_training(api, kind, settings)) == []


def test_nnx_follows_a_later_choice_of_implementation():
    module = build(jk.nnx, ATTENTION, normalize_qk=True)
    module.set_attributes(implementation="xla")
    assert custom_calls(lower(module, X)) == []


_EINSUMS = {
    f"{x}_einsum_cls": lambda: jnp.einsum for x in ("qk_attn_weights", "attn_weights_value")
}
RARE = [
    ("nnx", "RMSNorm", {}, {"mask": X > 0}, "no mask"),
    ("linen", "LayerNorm", {}, {"mask": X > 0}, "no mask"),
    ("nnx", "LayerNorm", {"reduction_axes": 1}, {}, "reduction_axes=1"),
    ("linen", "RMSNorm", {"feature_axes": (1, 2)}, {}, r"feature_axes=\(1, 2\)"),
    ("linen", "RMSNorm", {"dtype": jnp.complex64}, {}, "complex"),
    ("linen", "RMSNorm", {"epsilon": np.full((), 0.5, np.float32)}, {}, "epsilon"),
    ("linen", ATTENTION, _EINSUMS, {}, "qk_attn_weights_einsum and attn_weights_value_einsum"),
]


@pytest.mark.parametrize("api, kind, settings, call, cause", RARE, ids=[x[-1] for x in RARE])
def test_a_rare_option_falls_back(api, kind, settings, call, cause):
    parameters = parameters_of(build(libraries(api)[1], kind, **settings))

    def lower_with(implementation):
        module = build(getattr(jk, api), kind, implementation=implementation, **settings)
        return lower(lambda x: run(module, parameters, x, **call), X)

    with pytest.warns(jk.FallbackWarning, match=cause) as caught:
        assert custom_calls(lower_with(None)) == []
    assert [x.category for x in caught].count(jk.FallbackWarning) == 1
    assert custom_calls(lower_with("xla")) == []
    with pytest.raises(ValueError, match=f'implementation="cuda".*{cause}'):
        lower_with("cuda")


def test_statistics_across_devices_fall_back_inside_shard_map():
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    module = jk.linen.RMSNorm(use_scale=False, axis_name="model")
    spec = P(None, None, "model")
    split = jax.shard_map(lambda x: module.apply({}, x), mesh=mesh, in_specs=spec, out_specs=spec)
    x = jax.device_put(X, jax.NamedSharding(mesh, spec))
    assert_close(jax.jit(split)(x), jk.rms_norm(X))
    with pytest.warns(jk.FallbackWarning, match="axis_name='model'"):
        lower(split, x)


def test_sown_weights_warn_and_the_output_keeps_its_kernel():
    module = build(jk.nnx, ATTENTION)

    def sow(parameters):
        layer = nnx.merge(nnx.graphdef(module), parameters)
        return nnx.capture(layer, nnx.Intermediate)(X, sow_weights=True)

    with pytest.warns(jk.FallbackWarning, match="sow_weights"):
        assert custom_calls(lower(sow, parameters_of(module))) == ["jaxkern_attention_forward"]


@both
@pytest.mark.parametrize("policy, forwards", [(None, 2), (jk.save_attention, 1)])
def test_remat_with_the_policy_runs_attention_once(api, policy, forwards):
    def step(x):
        if api == "linen":
            module = build(jk.linen, ATTENTION, wrap=lambda cls: linen.remat(cls, policy=policy))
            return run(module, parameters_of(module), x)
        graph, parameters = nnx.split(build(jk.nnx, ATTENTION))
        forward = nnx.remat(lambda module, x: module(x), policy=policy)
        return with_gradients(lambda p, x: forward(nnx.merge(graph, p), x), parameters, x)

    assert custom_calls(lower(step, X)).count("jaxkern_attention_forward") == forwards


@both
@kinds
def test_modules_follow_the_default_of_each_call(api, kind):
    settings = {"normalize_qk": True} if kind == ATTENTION else {}
    with jk.default_implementation("xla"):
        module = build(getattr(jk, api), kind, **settings)
        parameters = parameters_of(module)

    def run(x):
        return apply(module, parameters, x)

    assert custom_calls(lower(run, X))
    with jk.default_implementation("xla"):
        assert custom_calls(lower(lambda x: jax.jvp(run, (x,), (x,)), X)) == []


@both
def test_the_default_is_not_handed_to_an_attention_fn(api):
    module = build(getattr(jk, api), ATTENTION, attention_fn=FLAX[api].dot_product_attention)
    with jk.default_implementation("xla"):
        assert custom_calls(lower(lambda x: apply(module, parameters_of(module), x), X)) == []


@both
def test_complex_attention_is_flax_own(api):
    ours, flax_own = (build(x, ATTENTION, param_dtype=jnp.complex64) for x in libraries(api))
    x, parameters = X + 1j * X[::-1], parameters_of(flax_own)
    call = {"is_causal": True} if api == "nnx" else {}
    ours = ours if api == "nnx" else ours.clone(is_causal=True)
    expected = jax.jit(lambda x: apply(flax_own, parameters, x, mask=CAUSAL_MASK))(x)
    assert_close(jax.jit(lambda x: apply(ours, parameters, x, **call))(x), expected)
    with pytest.warns(jk.FallbackWarning, match="no complex numbers"):
        lower(lambda x: apply(ours, parameters, x), x)
