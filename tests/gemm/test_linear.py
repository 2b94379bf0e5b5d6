"""`linear`, `norm_linear` and `mlp`, with arrays and with quantized weights."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import pointwise_oracle
import quantized_oracle as oracle
from gemm_oracle import ACTIVATIONS
from jaxkern.inference import linear, mlp, norm_linear
from lowering import custom_calls, lower
from meshes import (
    AUTO,
    EXPLICIT,
    auto_or_explicit,
    collectives,
    first_operands,
    make_mesh,
    partitioned_with_kernels,
    place,
)
from quantized_oracle import assert_linear, normal, random_weight
from rounding import EXACT_ROUNDING, Exact, assert_accurate, assert_same

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
both_kinds = pytest.mark.parametrize("quantized", [False, True], ids=["dense", "int8"])


def weight(shape, quantized, seed=1):
    w = random_weight(shape, 32, seed=seed)
    return w if quantized else oracle.dense(w).astype(F32)


def run(function, arrays, implementation, **options):
    """The results, and those of the reference on the CPU."""
    bound = functools.partial(function, precision="highest", **options)
    actual = jax.jit(functools.partial(bound, implementation=implementation))(*arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        plain = functools.partial(bound, implementation="xla")
        return actual, jax.jit(plain, compiler_options=EXACT_ROUNDING)(*arrays)


@both_kinds
@pytest.mark.parametrize(
    ("activation", "dtype"),
    list(zip(ACTIVATIONS, (BF16, F16, F32, F32, BF16, F32, F16, BF16), strict=True)),
)
def test_linear(activation, dtype, quantized, implementation):
    arrays = normal((2, 3, 72), dtype), weight((72, 40), quantized), normal(40)
    actual, reference = run(linear, arrays, implementation, activation=activation)
    assert actual.dtype == dtype
    assert_accurate("out", actual, reference, oracle.linear(*arrays, activation), dtype)


@pytest.mark.parametrize(
    ("activation", "size", "expected"),
    [
        ("gelu_tanh", 11, [11, 0, 100, 0]),
        ("sigmoid", 30, [1, 0, 1, 0]),
        ("quick_gelu", 30, [30, 0, 100, 0]),
        ("relu2", 30, [900, 0, 10_000, 0]),
    ],
)
def test_no_overflow_after_a_quantized_product(activation, size, expected, implementation):
    bias = np.array([size, -size, 100, -100], F16)
    x, w = np.zeros((1, 8), F16), random_weight((8, 4))
    out = linear(x, w, bias, activation=activation, implementation=implementation)
    np.testing.assert_array_equal(out, [expected])


@both_kinds
@pytest.mark.parametrize(("norm", "dtype"), [("layer", F16), ("rms", F32)])
def test_norm_linear(norm, dtype, quantized, implementation):
    x, scale = (1 + normal((5, 72))).astype(dtype), normal(72, seed=2)
    norm_bias = normal(72, seed=3) if norm == "layer" else None
    arrays = x, scale, norm_bias, weight((72, 40), quantized), normal(40)
    (out, normed), (_, reference) = run(norm_linear, arrays, implementation, norm=norm, epsilon=0.1)

    wide = np.asarray(x, float)
    wide -= wide.mean(-1, keepdims=True) if norm == "layer" else 0
    exact = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.1) * scale
    exact += 0 if norm_bias is None else norm_bias
    assert_accurate("normed", normed, reference, Exact(exact, np.ones_like(exact), 4), dtype)
    assert_linear(out, normed, *arrays[3:])


@both_kinds
@pytest.mark.parametrize(
    ("activation", "dtype", "options"),
    [
        ("gelu_tanh", F16, {}),
        ("gelu", F32, {"gated": True}),
        ("silu", BF16, {"gated": True, "gate_first": True}),
        ("clamped_swiglu", F32, {"gated": True}),
    ],
)
def test_mlp(activation, dtype, options, quantized, implementation):
    x, width = normal((2, 3, 40), dtype), 112 if options else 56
    spread = 5 if activation == "clamped_swiglu" else 1  # Enough to reach the limits.
    first = weight((40, width), quantized), spread * normal(width)
    second = weight((56, 24), quantized, seed=2), normal(24)
    arrays = x, *first, *second
    actual, reference = run(mlp, arrays, implementation, activation=activation, **options)

    hidden = oracle.linear(x, *first).value
    up, gate = np.split(hidden, 2, -1) if options else (1, hidden)
    if options.get("gate_first"):
        up, gate = gate, up
    hidden = pointwise_oracle.gated_activation(gate, 1, activation, up)["out"].value
    exact = oracle.linear(hidden, *second)
    assert_accurate("out", actual, reference, exact, dtype)


@pytest.mark.host
@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(
    ("quantized", "gated", "calls"),
    [
        (False, False, ["bias_activation_forward"]),
        (False, True, ["gated_activation_forward"]),
        (True, False, ["quantized_matmul", "quantized_matmul"]),
        (True, True, ["quantized_matmul", "gated_activation_forward", "quantized_matmul"]),
    ],
)
def test_the_bias_of_an_mlp_takes_no_kernel_of_its_own(quantized, gated, calls):
    block = functools.partial(mlp, activation="silu", gated=gated, implementation="cuda")
    first, second = weight((8, 16), quantized), weight((8 if gated else 16, 8), quantized)
    text = lower(block, normal((2, 8), BF16), first, normal(16), second)
    assert sorted(custom_calls(text)) == sorted(f"jaxkern_{name}" for name in calls)


@pytest.mark.host
@both_kinds
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_tensor_parallel_mlp_needs_one_sum(kind, quantized):
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu")[:2])
    arrays = normal((3, 40)), weight((40, 128), quantized), normal(128), weight((128, 8), quantized)
    specs = P(), P(None, "model"), P("model"), P("model")
    block = functools.partial(mlp, activation="gelu")
    split = block
    if kind == "manual":
        split = jax.shard_map(
            lambda *shards: jax.lax.psum(block(*shards), "model"), in_specs=specs, out_specs=P()
        )
    placed = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(split).lower(*placed).compile()
    assert set(re.findall("all-gather|all-reduce|all-to-all", compiled.as_text())) == {"all-reduce"}
    assert_same(compiled(*placed), jax.jit(block)(*arrays), F32)


@pytest.mark.host
@both_kinds
@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], ids=str)
@pytest.mark.parametrize("K", [128, 136], ids=["equal-groups", "short-group"])
def test_split_rows_are_summed_before_the_bias_and_activation(extension, kinds, quantized, K):
    mesh, both = make_mesh(kinds), ("data", "model")
    arrays = normal((3, K)), weight((K, 8), quantized), normal(8)
    leaves, tree = jax.tree.flatten(arrays)
    # Scales that the devices do not divide stay whole.
    rows = [P() if len(x) % 4 else P(both) for x in leaves[1:-1]]
    placed = tree.unflatten(place(mesh, leaves, (P(None, both), *rows, P())))
    layer = functools.partial(linear, activation="gelu")
    assert_same(jax.jit(layer)(*placed), layer(*arrays), F32)
    text = partitioned_with_kernels(layer, *placed)
    assert set(collectives(text)) == {("all-reduce", 3 * 8)}
    assert first_operands(text, "jaxkern_quantized_matmul") == (
        {(1, 3, K // 4)} if quantized else set()
    )

    grads = jax.jit(jax.grad(lambda *xs: jnp.square(layer(*xs)).sum(), (0, 2)))
    assert_same(grads(*placed), grads(*arrays), F32)


@pytest.mark.host
@pytest.mark.parametrize("M", [3, 300], ids=["kernel", "dequantized"])
def test_no_share_of_a_split_product_is_rounded_before_the_sum(extension, M):
    arrays = normal((M, 128), jnp.float16), weight((128, 8), True)
    placed = place(make_mesh(AUTO, (1, 2)), arrays, (P(None, "model"), P("model")))
    text = partitioned_with_kernels(linear, *placed)
    before, total, _ = text.partition(" all-reduce(")
    assert total
    assert not re.search(
        rf"f16\[(1,)?{M},(1,)?8\]", before[before.index("ENTRY") :].split("\n", 1)[1]
    )


@pytest.mark.host
@both_kinds
@auto_or_explicit
def test_a_gated_mlp_pairs_its_split_halves_and_gathers_nothing(extension, kind, quantized):
    mesh, specs = make_mesh(kind, (1, 4)), (P(), P(None, "model"), P("model"), P("model"))
    arrays = normal((3, 40)), weight((40, 256), quantized), normal(256), weight((128, 8), quantized)
    block = functools.partial(mlp, activation="silu", gated=True)
    placed = place(mesh, arrays, specs)
    assert_same(jax.jit(block)(*placed), block(*arrays), F32)
    text = partitioned_with_kernels(block, *placed)
    assert first_operands(text, "jaxkern_gated_activation_forward") == {(3, 2, 32)}
    # No array that moves is larger than a device's own piece of the projection.
    assert max(size for _, size in collectives(text)) == 3 * 64


@pytest.mark.host
@both_kinds
@pytest.mark.parametrize(
    ("x_spec", "weight_spec", "out_spec"),
    [
        (P("data", "model"), P(None, "model"), P("data", "model")),
        (P("data", None, "model"), P("model", "data"), P("data")),
        (P("data"), P("data", "model"), P("data", None, "model")),
    ],
    ids=["split-sequence", "fully-sharded-rows", "fully-sharded-columns"],
)
def test_tokens_stay_on_a_mesh_axis_that_splits_the_weight_too(
    quantized, x_spec, weight_spec, out_spec
):
    mesh = make_mesh(AxisType.Explicit)
    arrays = normal((2, 4, 128)), weight((128, 8), quantized)
    out = jax.jit(linear)(*place(mesh, arrays, (x_spec, weight_spec)))
    assert out.sharding.is_equivalent_to(NamedSharding(mesh, out_spec), 3)
    assert_same(out, linear(*arrays), F32)


X, W = normal((2, 8)), normal((8, 8))
CLAMPED, NEEDS_GATE = {"activation": "clamped_swiglu"}, '"clamped_swiglu" needs a gate'


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linear(X, W[:4]), ValueError, "weight must be [K, N]"),
        (lambda: linear(X, W.astype(np.int8)), TypeError, "weight must be bfloat16"),
        (lambda: linear(X, W, X), ValueError, "bias must have the shape (8,)"),
        (lambda: linear(X, W, activation="swish"), ValueError, "but got 'swish'"),
        (lambda: linear(X, random_weight((8, 8)), activation="elu"), ValueError, "but got 'elu'"),
        (lambda: linear(X, W, **CLAMPED), ValueError, NEEDS_GATE),
        (lambda: linear(X, random_weight((8, 8)), **CLAMPED), ValueError, NEEDS_GATE),
        (lambda: mlp(X, W, None, W, **CLAMPED), ValueError, NEEDS_GATE),
        (lambda: linear(X, W, implementation="cudnn"), ValueError, "but got 'cudnn'"),
        (lambda: norm_linear(X, X[0], None, W, norm="batch"), ValueError, "but got 'batch'"),
        (lambda: norm_linear(X, X[0], X[0], W, norm="rms"), ValueError, "norm_bias was given"),
        (lambda: mlp(X, W, X[0, :4], W, activation="relu"), ValueError, "bias_in must have"),
        (lambda: mlp(X, W, None, W, activation="silu", gated=True), ValueError, "weight_out must"),
        (lambda: mlp(X, W[:, :7], None, W, activation="silu", gated=True), ValueError, "2 * W"),
        (lambda: mlp(X, W, None, W, activation="silu", gate_first=True), ValueError, "gated is"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("kind", "M", "dtype", "gate_first"),
    [
        ("int8", 3, F32, False),
        pytest.param("int8", 16, BF16, True, marks=pytest.mark.gpu),
        pytest.param("int4", 1, F16, False, marks=pytest.mark.gpu),
        pytest.param("mxfp4", 30, BF16, True, marks=pytest.mark.gpu),
    ],
)
def test_a_gate_in_a_quantized_product(kind, M, dtype, gate_first, kernel_path, implementation):
    x, w, bias = normal((M, 1024), dtype), oracle.weight_in(kind, (1024, 288), 128), normal(288)
    options = {"activation": "clamped_swiglu", "gated": True, "gate_first": gate_first}
    actual, reference = run(mlp, (x, w, bias, np.eye(144, dtype=dtype)), implementation, **options)
    up, gate = np.split(oracle.linear(x, w, bias).value, 2, -1)[:: -1 if gate_first else 1]
    exact = pointwise_oracle.gated_activation(gate, 1, "clamped_swiglu", up)["out"].value
    assert_same(actual, exact.astype(dtype), dtype)
    assert_same(reference, exact.astype(dtype), dtype)


@pytest.mark.gpu
def test_a_gate_with_more_sums_than_a_split_may_have(kernel_path, implementation):
    x, w = normal((128, 128), BF16), oracle.weight_in("int8", (128, 2 * 18944), 128)
    down = normal((18944, 8), BF16) / 128
    assert_same(*run(mlp, (x, w, None, down), implementation, activation="silu", gated=True), BF16)


@pytest.mark.host
def test_a_fused_gate_takes_no_kernel_and_has_the_same_gradients(extension):
    first, second = random_weight((40, 64)), random_weight((32, 8))

    def block(x, bias, first=first):
        return mlp(x, first, bias, second, activation="silu", gated=True)

    def grads(function):
        return jax.jit(jax.grad(lambda *xs: function(*xs).sum(), (0, 1)))(*arrays)

    arrays = normal((2, 40)), normal(64)
    assert custom_calls(lower(block, *arrays)) == ["jaxkern_quantized_matmul"] * 2
    many = lower(jax.vmap(block, (0, None)), normal((100, 2, 40)), arrays[1])
    assert custom_calls(many) == ["jaxkern_dequantize"] * 2
    assert_same(grads(block), grads(functools.partial(block, first=jk.dequantize(first))), F32)
