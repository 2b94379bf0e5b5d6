"""The modules against their Flax namesakes: arguments, parameters, results and checkpoints."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

import jaxkern as jk
from flax_trial import (
    ATTENTION,
    CAUSAL_MASK,
    KEY,
    LENGTH,
    MEMORY,
    WIDTH,
    X,
    apply,
    assert_as_accurate,
    assert_close,
    assert_identical,
    assert_same_types,
    both,
    build,
    kinds,
    libraries,
    norms,
    parameters_of,
    run,
)


def assert_matches_flax(api, kind, settings, inputs=(X,), **call):
    ours, flax_own = (build(library, kind, **settings) for library in libraries(api))
    parameters = parameters_of(flax_own, *inputs)
    assert_identical(parameters_of(ours, *inputs), parameters)
    assert_close(run(ours, parameters, *inputs, **call), run(flax_own, parameters, *inputs, **call))


@both
@kinds
@pytest.mark.parametrize("method", ["__init__", "__call__"])
def test_every_argument_of_flax_keeps_its_place_and_default(api, kind, method):
    classes = [getattr(library, kind) for library in libraries(api)]
    assert issubclass(*classes)
    ours, flax_own = (inspect.signature(getattr(x, method)).parameters for x in classes)
    added = {"implementation", "is_causal"} - flax_own.keys()
    assert [name for name in ours if name not in added] == list(flax_own)
    for name, parameter in flax_own.items():
        default = getattr(jk, api).attention_fn if name == "attention_fn" else parameter.default
        assert (ours[name].kind, ours[name].default) == (parameter.kind, default), name


@pytest.mark.host
@both
@pytest.mark.parametrize(
    "kind, settings",
    [
        ("LayerNorm", {"epsilon": 0.5}),
        ("LayerNorm", {"use_scale": False, "use_fast_variance": False}),
        ("LayerNorm", {"reduction_axes": (1, 2), "use_bias": False}),
        ("LayerNorm", {"reduction_axes": 1}),
        ("RMSNorm", {"epsilon": 0.5}),
        ("RMSNorm", {"use_scale": False, "reduction_axes": (-1, -2)}),
    ],
    ids=str,
)
def test_a_norm_matches_flax(api, kind, settings):
    assert_matches_flax(api, kind, settings)


@pytest.mark.host
@both
@pytest.mark.parametrize(
    "reduction_axes, feature_axes, features",
    [((1, 2), (2, 1), LENGTH * WIDTH), ((1, 2), 1, LENGTH), (-1, (1, 2), LENGTH * WIDTH)],
    ids=str,
)
def test_weights_lie_along_the_feature_axes(api, reduction_axes, feature_axes, features):
    settings = {"reduction_axes": reduction_axes, "feature_axes": feature_axes}
    size = {"num_features": features} if api == "nnx" else {}
    assert_matches_flax(api, "LayerNorm", settings | size)


@pytest.mark.host
@both
def test_a_masked_norm_matches_flax(api):
    assert_matches_flax(api, "LayerNorm", {}, mask=MEMORY > 0)


@pytest.mark.host
@both
def test_a_norm_shares_statistics_along_a_named_axis(api):
    def mapped(library):
        module = build(library, "RMSNorm", axis_name="rows")
        return jax.jit(jax.vmap(lambda x: apply(module, parameters, x), axis_name="rows"))(X)

    parameters = parameters_of(build(libraries(api)[1], "RMSNorm"))
    assert_close(*map(mapped, libraries(api)))


@pytest.mark.host
@both
@pytest.mark.parametrize(
    "settings, inputs, call",
    [
        ({"normalize_qk": True, "use_bias": False}, (X,), {"mask": CAUSAL_MASK}),
        (
            {"qkv_features": 8, "out_features": 5, "dropout_rate": 0.5, "deterministic": True},
            (X, MEMORY[:, :4], X[:, :4]),
            {},
        ),
    ],
    ids=["QK norm and mask", "cross attention"],
)
def test_attention_matches_flax(api, settings, inputs, call):
    assert_matches_flax(api, ATTENTION, settings, inputs, **call)


@pytest.mark.host
def test_nnx_groups_heads_as_flax_does():
    assert_matches_flax("nnx", ATTENTION, {"num_heads": 4, "num_kv_heads": 2}, is_causal=True)


@both
@kinds
def test_bfloat16_is_as_accurate_as_flax_on_the_kernels(api, kind, implementation):
    ours, flax_own = libraries(api)
    is_attention = kind == ATTENTION
    settings, call = ({"normalize_qk": True}, {"mask": CAUSAL_MASK}) if is_attention else ({}, {})
    x = X.astype(jnp.bfloat16)
    wide = build(flax_own, kind, **settings)
    parameters = parameters_of(wide)
    with jax.default_matmul_precision("highest"):
        exact = run(wide, parameters, x.astype(np.float32), **call)
    settings |= {"dtype": jnp.bfloat16}
    actual = run(
        build(ours, kind, implementation=implementation, **settings), parameters, x, **call
    )
    assert_as_accurate(actual, run(build(flax_own, kind, **settings), parameters, x, **call), exact)


@pytest.mark.host
@both
@kinds
def test_dtypes_are_promoted_as_in_flax(api, kind):
    def types(library, x, **settings):
        def initialize_and_apply(x):
            module = build(library, kind, **settings)
            parameters = parameters_of(module, x)
            return parameters, apply(module, parameters, x)

        return jax.eval_shape(initialize_and_apply, x)

    cases = [
        ("bfloat16", {}),
        ("bfloat16", {"param_dtype": jnp.bfloat16}),
        ("float16", {"param_dtype": jnp.bfloat16}),
        ("float32", {"dtype": jnp.float16}),
        ("int32", {"param_dtype": jnp.bfloat16}),
    ]
    if (api, kind) == ("linen", ATTENTION):
        cases.append(("bfloat16", {"param_dtype": jnp.bfloat16, "force_fp32_for_softmax": True}))
    for dtype, settings in cases:
        assert_same_types(*(types(x, X.astype(dtype), **settings) for x in libraries(api)))


@pytest.mark.host
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_linen_rounds_only_the_result_of_a_norm(dtype):
    # In bfloat16, all of these inputs would be 1024.
    x = np.array([1023, 1024, 1025, 1026], dtype)
    out, _ = jk.linen.LayerNorm(dtype=jnp.bfloat16).init_with_output(KEY, x)
    assert_identical(out, (np.array([-3, -1, 1, 3]) / np.sqrt(5)).astype(jnp.bfloat16))


@pytest.mark.host
@norms
def test_nnx_calls_its_promote_dtype(kind):
    def negate(arrays, dtype):
        return tuple(-x for x in arrays)

    assert_matches_flax("nnx", kind, {"promote_dtype": negate})


def test_nnx_leaves_its_rngs_where_flax_does():
    def next_keys(library):
        rngs = nnx.Rngs(params=0, dropout=1)
        module = build(library, ATTENTION, normalize_qk=True, dropout_rate=0.5, rngs=rngs)
        return [
            jax.random.key_data(stream()) for stream in (rngs.params, rngs.dropout, module.rngs)
        ]

    assert_identical(*map(next_keys, libraries("nnx")))


@both
def test_dropout_draws_the_key_that_flax_draws(api, implementation):
    ours, flax_own = libraries(api)
    settings = {"dropout_rate": 0.5, "broadcast_dropout": False}
    module = build(ours, ATTENTION, implementation=implementation, **settings)
    plugged = build(flax_own, ATTENTION, attention_fn=ours.attention_fn, **settings)
    parameters = parameters_of(build(flax_own, ATTENTION))

    def output(module, **call):
        return jax.jit(functools.partial(apply, module, **call))(parameters, X)

    dropped = output(module, deterministic=False)
    assert_close(dropped, output(plugged, deterministic=False))
    assert not np.allclose(dropped, output(module, deterministic=True), atol=0.01)


def test_nnx_drops_anew_in_each_step_until_eval():
    module = build(jk.nnx, ATTENTION, dropout_rate=0.5, deterministic=False)
    step = nnx.jit(lambda module: module(X))
    assert not np.allclose(step(module), step(module), atol=0.01)
    module.eval()
    assert_identical(step(module), step(module))


def test_nnx_decodes_as_flax_attends_causally(implementation):
    settings = {"num_heads": 4, "num_kv_heads": 2, "normalize_qk": True, "precision": "highest"}
    module = build(jk.nnx, ATTENTION, implementation=implementation, **settings)
    module.init_cache(X.shape)
    step = nnx.jit(lambda module, x: module(x, decode=True, is_causal=True))
    steps = np.concatenate([step(module, X[:, i : i + 1]) for i in range(LENGTH)], axis=1)
    with jax.default_matmul_precision("highest"):
        expected = nnx.jit(lambda x: x(X, is_causal=True))(build(nnx, ATTENTION, **settings))
    assert_close(steps, expected)
    assert module.cache_index[...] == LENGTH


def test_linen_decodes_as_flax_attends_causally(implementation):
    settings = {"normalize_qk": True, "precision": "highest"}
    flax_own = build(linen, ATTENTION, **settings)
    settings |= {"decode": True, "is_causal": True, "implementation": implementation}
    module = build(jk.linen, ATTENTION, **settings)
    whole, variables = jax.jit(module.init_with_output)(KEY, X)
    assert_identical(variables, jax.jit(flax_own.clone(decode=True).init)(KEY, X))
    expected = jax.jit(flax_own.apply)(variables, X, mask=CAUSAL_MASK)
    step, steps = jax.jit(functools.partial(module.apply, mutable="cache")), []
    for i in range(LENGTH):
        out, cache = step(variables, X[:, i : i + 1])
        variables |= cache
        steps.append(out)
    assert_close([whole, np.concatenate(steps, axis=1)], [expected, expected])


@pytest.mark.host
def test_linen_names_and_records_a_model_as_flax_does():
    def variables(library, **settings):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                x = build(library, "RMSNorm")(build(library, "LayerNorm")(x), mask=MEMORY > 0)
                x = build(library, ATTENTION, normalize_qk=True, **settings)(x, sow_weights=True)
                return build(library, "MultiHeadDotProductAttention")(x)

        return jax.jit(lambda: Model().init(KEY, X, capture_intermediates=True, mutable=True))()

    assert_close(variables(jk.linen, implementation="xla"), variables(linen))


@pytest.mark.host
def test_nnx_sows_the_weights_that_flax_does():
    def sown(library, **settings):
        module = build(library, ATTENTION, **settings)
        return nnx.jit(lambda x: nnx.capture(x, nnx.Intermediate)(X, sow_weights=True))(module)

    expected = sown(nnx)
    assert len(jax.tree.leaves(expected)) == 2
    assert_close(sown(jk.nnx, implementation="xla"), expected)


@pytest.mark.host
@both
@pytest.mark.parametrize("ours_saves", [True, False])
def test_a_checkpoint_loads_into_the_other_library(api, ours_saves, tmp_path):
    def model(library):
        extras = {"LayerNorm": {}, "RMSNorm": {}, ATTENTION: {"normalize_qk": True}}
        return {kind: build(library, kind, **extra) for kind, extra in extras.items()}

    def outputs(modules, parameters):
        return jax.jit(lambda p: [apply(modules[kind], p[kind], X) for kind in p])(parameters)

    saver, loader = map(model, libraries(api)[:: 1 if ours_saves else -1])
    trained = {kind: jax.tree.map(lambda x: -x, parameters_of(saver[kind])) for kind in saver}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", trained)
        checkpointer.wait_until_finished()
        fresh = {kind: parameters_of(module) for kind, module in loader.items()}
        loaded = checkpointer.restore(tmp_path / "model", fresh)
    assert_identical(loaded, trained)
    assert_close(outputs(loader, loaded), outputs(saver, trained))


@both
@kinds
def test_an_unknown_implementation_is_refused(api, kind):
    with pytest.raises(ValueError, match=r"implementation must be.*'cudnn'"):
        parameters_of(build(getattr(jk, api), kind, implementation="cudnn"))


@both
def test_an_attention_fn_that_cannot_take_the_implementation_is_refused(api):
    ours, flax_own = libraries(api)
    module = build(
        ours, ATTENTION, attention_fn=flax_own.dot_product_attention, implementation="xla"
    )
    with pytest.raises(TypeError, match="hands implementation to its attention_fn"):
        apply(module, parameters_of(module), X)


@norms
def test_nnx_refuses_an_input_of_another_width(kind):
    with pytest.raises(ValueError, match=r"32 features.*\(2, 6, 5\).*num_features=5"):
        build(jk.nnx, kind)(X[..., :5])
