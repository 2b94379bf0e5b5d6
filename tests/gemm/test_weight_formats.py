"""int4, mxfp4 and fp8 weights in the blocks, under transformations and over devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import quantized_oracle as oracle
from lowering import custom_calls, lower
from meshes import EXPLICIT, auto_or_explicit, collectives, make_mesh, place
from quantized_oracle import KINDS, normal, weight_in
from rounding import assert_same

pytestmark = pytest.mark.host

BF16, F32 = jnp.bfloat16, jnp.float32
every_kind = pytest.mark.parametrize("kind", KINDS)
dense = functools.partial(
    jax.tree.map, lambda w: F32(oracle.dense(w)), is_leaf=lambda x: hasattr(x, "shape")
)


@jax.jit
def with_x_grad(x, w, bias=None):
    out, pull_back = jax.vjp(lambda x: jk.linear(x, w, bias, activation="silu"), x)
    return out, *pull_back(jnp.cos(out))


@every_kind
def test_empty_arrays_need_no_kernel(kind, extension):
    for M, K, N in [(0, 40, 5), (3, 0, 5), (3, 40, 0)]:
        x, w, bias = normal((M, K)), weight_in(kind, (K, N)), normal(N)
        out = jk.quantized_matmul(x, w, bias, implementation="cuda")
        np.testing.assert_array_equal(out, np.tile(bias, (M, 1)))


def test_the_blocks_take_any_mix_of_formats():
    def blocks(x, gate, up, down, packed):
        pair = jk.mlp(x, (gate, up), None, down, activation="silu", gated=True)
        halves = jk.mlp(x, packed, None, down, activation="gelu", gated=True)
        ungated = jk.mlp(x, up, None, down, activation="relu")
        return (pair + halves + ungated + jk.inference.norm_linear(x, None, None, gate)[0]).sum()

    shapes = [(40, 40)] * 3 + [(40, 80)]
    weights, run = list(map(weight_in, KINDS, shapes)), jax.jit(jax.value_and_grad(blocks))
    assert_same(run(normal((5, 40)), *weights), run(normal((5, 40)), *dense(weights)), F32)


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_scales_get_gradients_and_codes_none(kind):
    x, w = normal((4, 150)), weight_in(kind, (150, 136), 128)
    grad = jax.jit(jax.grad(lambda w: jk.quantized_matmul(x, w).sum(), allow_int=True))(w)
    assert_same(grad.scales, F32(oracle.scales_grad(w, x.sum(0)[:, None] * oracle.dense(w))), F32)
    assert grad.values.dtype == jax.dtypes.float0 or not F32(grad.values).any()


@every_kind
def test_scan_over_layers_keeps_no_copy(kind):
    def run(x, stack):
        return jax.lax.scan(lambda x, w: (jk.linear(x, w, activation="silu"), 0), x, stack)[0].sum()

    x, stack = normal((2, 96)), weight_in(kind, (3, 96, 96))
    both = jax.jit(jax.value_and_grad(run))
    assert_same(both(x, stack), both(x, dense(stack)), F32)
    program = jax.make_jaxpr(lambda x, stack: jax.vjp(lambda x: run(x, stack), x)[1])(x, stack)
    kept = [x for x in program.jaxpr.outvars if x.aval.size >= stack.values.size]
    assert kept
    assert all(x in program.jaxpr.invars for x in kept)


def test_vmap_over_weights_with_their_own_orders():
    x, w = normal((2, 5, 40)), weight_in("ordered", (3, 40, 8), 16)
    out = jax.jit(jax.vmap(jax.vmap(jk.quantized_matmul, (None, 0)), (0, None)))(x, w)
    assert_same(out, x[:, None] @ dense(w), F32)


@every_kind
def test_export_with_the_weight_as_an_argument(kind):
    pytest.importorskip("flatbuffers")
    x, w = normal((4, 40)), weight_in(kind, (40, 8))
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("M, 40"), F32)
    exported = jax.export.export(jax.jit(jk.quantized_matmul), platforms=["cpu"])(tokens, w)
    assert_same(jax.export.deserialize(exported.serialize()).call(x, w), x @ dense(w), F32)


def placed(mesh, w, spec):
    """A leaf that the devices do not divide is replicated."""
    leaves, tree = jax.tree.flatten(w)
    fits = [spec[0] is None or len(x) % mesh.shape[spec[0]] == 0 for x in leaves]
    specs = [P(*spec[: x.ndim]) if ok else P() for x, ok in zip(leaves, fits, strict=True)]
    return tree.unflatten(place(mesh, leaves, specs))


@auto_or_explicit
@pytest.mark.parametrize(
    ("format", "K", "group_size", "spec", "weight_stays"),
    [
        ("ordered", 50, 16, (None, "model"), True),
        ("mxfp4", 128, 32, ("model", None), True),
        ("int4", 192, 64, ("model", None), True),  # A group lies on both devices.
        ("int4", 192, 128, ("model", None), True),  # And the last one is short.
        ("ordered", 128, 32, ("model", None), True),
        ("fp8", 300, 128, ("model", None), True),
        ("int4", 60, 30, ("model", None), False),  # Half of x has 30 rows, and a run 32.
    ],
)
def test_weight_split_over_devices(kind, format, K, group_size, spec, weight_stays):
    x, w, bias = normal((2, K)), weight_in(format, (K, 48), group_size), normal(48)
    mesh = make_mesh(kind)
    arguments = *place(mesh, [x], [P("data", spec[0])]), placed(mesh, w, spec), bias
    compiled = with_x_grad.lower(*arguments).compile()
    before = x @ dense(w) + bias
    out, slope = before / (1 + np.exp(-before)), 1 / (1 + np.exp(-before))
    expected = out, (np.cos(out) * (slope + out * (1 - slope))) @ dense(w).T
    assert_same(compiled(*arguments), expected, F32)
    # As for int8, XLA shifts the scales of a short last group between neighbours in the gradient.
    sizes = [size for name, size in collectives(compiled.as_text()) if name != "collective-permute"]
    assert (max(sizes) <= x.size) == weight_stays


def test_rows_split_inside_shard_map():
    x, w, mesh = normal((4, 128)), weight_in("int4", (128, 8)), make_mesh(EXPLICIT)

    @jax.shard_map(mesh=mesh, in_specs=(P(None, "model"), P("model")), out_specs=P())
    def run(x, w):
        return jax.lax.psum(jk.quantized_matmul(x, w), "model")

    out = jax.jit(run)(*place(mesh, [x, w], [P(None, "model"), P("model")]))
    assert_same(out, x @ dense(w), F32)


@every_kind
@pytest.mark.parametrize(("M", "call"), [(4, "quantized_matmul"), (257, "dequantize")])
def test_a_gpu_runs_the_kernels(kind, M, call, extension):
    x, w = normal((M, 40), BF16), weight_in(kind, (40, 8))
    assert custom_calls(lower(jk.quantized_matmul, x, w)) == [f"jaxkern_{call}"]


@every_kind
def test_a_gpu_runs_the_kernel_on_its_own_rows(kind, extension):
    mesh, spec = make_mesh(EXPLICIT), ("model", None)
    x, w = normal((4, 256), BF16), weight_in(kind, (256, 48))
    arguments = *place(mesh, [x], [P(None, "model")]), placed(mesh, w, spec)
    assert custom_calls(lower(jk.quantized_matmul, *arguments)) == ["jaxkern_quantized_matmul"]
