"""The modules under Flax's transformations, and with partitioned parameters on CPU devices."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from flax_trial import (
    ATTENTION,
    KEY,
    X,
    apply,
    assert_close,
    assert_identical,
    build,
    libraries,
    parameters_of,
    run,
    waves,
    with_gradients,
)
from lowering import custom_calls, lower

pytestmark = pytest.mark.host

LAYERS = 2
KERNELS = {f"jaxkern_{x}_{way}" for x in ("norm", "attention") for way in ("forward", "backward")}


def nnx_block(library, rngs, **settings):
    return nnx.Sequential(
        build(library, "LayerNorm", rngs=rngs),
        build(library, ATTENTION, rngs=rngs, normalize_qk=True, **settings),
        build(library, "RMSNorm", rngs=rngs),
    )


def assert_matches_flax_and_reaches_the_kernels(ours, flax_own, parameters):
    assert_close(with_gradients(ours, parameters, X), with_gradients(flax_own, parameters, X))
    assert set(custom_calls(lower(lambda: with_gradients(ours, parameters, X)))) == KERNELS


@pytest.mark.usefixtures("extension")
def test_nnx_jit_scan_and_remat():
    def stack(library):
        create = nnx.vmap(lambda key: nnx_block(library, nnx.Rngs(key)))
        graph, parameters = nnx.split(nnx.jit(create)(jax.random.split(KEY, LAYERS)))

        @nnx.jit
        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        @nnx.remat
        def forward(block, x):
            return x + block(x)

        return lambda parameters, x: forward(nnx.merge(graph, parameters), x), parameters

    (ours, parameters), (flax_own, expected) = map(stack, libraries("nnx"))
    assert_identical(parameters, expected)
    assert_matches_flax_and_reaches_the_kernels(ours, flax_own, parameters)


def test_equal_nnx_modules_share_a_compiled_program():
    first, second = (nnx_block(jk.nnx, nnx.Rngs(i), implementation="xla") for i in range(2))
    assert nnx.graphdef(first) == nnx.graphdef(second)


@pytest.mark.usefixtures("extension")
def test_linen_jit_scan_remat_and_vmap():
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}

    def wrap(cls):
        return linen.jit(linen.remat(linen.vmap(cls, **axes)))

    def stack(library):
        class Block(linen.Module):
            @linen.compact
            def __call__(self, x, _):
                y = build(library, "LayerNorm", wrap=wrap)(x)
                y = build(library, ATTENTION, wrap=wrap, normalize_qk=True)(y)
                return x + build(library, "RMSNorm", wrap=wrap)(y), None

        module = linen.scan(Block, length=LAYERS, **axes)()
        return lambda *xs: apply(module, *xs, None)[0], parameters_of(module, X, None)

    (ours, parameters), (flax_own, expected) = map(stack, libraries("linen"))
    assert_identical(parameters, expected)
    assert_matches_flax_and_reaches_the_kernels(ours, flax_own, parameters)


def mesh_of(axis_type):
    return jax.make_mesh(
        (2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_nnx_partitions_its_parameters_as_flax_does(axis_type):
    def block(library, is_split):
        def split(**axes):
            return {f"{name}_metadata": {"out_sharding": x} for name, x in axes.items() if is_split}

        rngs = nnx.Rngs(0)
        heads = split(
            kernel=(None, "model", None), out_kernel=("model", None, None), query_ln_scale=(None,)
        )
        return nnx.List(
            [
                build(library, "LayerNorm", rngs=rngs, **split(scale=(None,), bias=(None,))),
                build(library, ATTENTION, rngs=rngs, normalize_qk=True, **heads),
                build(library, "RMSNorm", rngs=rngs, **split(scale=("model",))),
            ]
        )

    def results(block, x, **call):
        graph, parameters = nnx.split(block)

        def loss(parameters, x):
            first, attention, last = nnx.merge(graph, parameters)
            return jnp.sum(last(attention(first(x), is_causal=True, **call)) * X)

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1)))(parameters, x))

    expected = results(block(nnx, False), X)
    with jax.set_mesh(mesh_of(axis_type)):
        ours, flax_own = (block(library, True) for library in libraries("nnx"))
        assert_identical(nnx.state(ours), nnx.state(flax_own))
        assert ours[1].query.kernel[...].sharding.spec[:2] == (None, "model")
        call = {"out_sharding": P("data")} if axis_type is AxisType.Explicit else {}
        actual = results(ours, jax.device_put(X, P("data")), **call)
    # The key's bias, whose gradient is 0, has no scale of its own to be compared by.
    assert_close(
        *(jnp.concatenate([jax.device_get(x).ravel() for x in xs]) for xs in (actual, expected))
    )


@pytest.mark.parametrize(
    "kind, axes",
    [
        ("LayerNorm", {"scale_init": ("model",), "bias_init": ("model",)}),
        ("RMSNorm", {"scale_init": ("model",)}),
        (ATTENTION, {"kernel_init": (None, "model"), "out_kernel_init": ("model", None)}),
    ],
    ids=["LayerNorm", "RMSNorm", ATTENTION],
)
def test_linen_partitions_its_parameters_as_flax_does(kind, axes):
    boxed = {name: linen.with_partitioning(waves, names) for name, names in axes.items()}
    ours, flax_own = (build(library, kind, **boxed) for library in libraries("linen"))
    parameters = parameters_of(ours)
    assert_identical(parameters, parameters_of(flax_own))
    specs = linen.get_partition_spec(parameters)
    assert any("model" in spec for spec in jax.tree.leaves(specs))
    mesh = mesh_of(AxisType.Auto)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (specs, P("data")))
    actual = run(ours, *jax.device_put((parameters, X), shardings))
    assert_close(actual, run(flax_own, parameters, X))
