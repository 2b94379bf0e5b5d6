"""The product with an int8 weight: every tile, split and edge of its kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import quantized_oracle as oracle
from jaxkern._mechanism import pairing
from jaxkern._ops.gemm.quantized_matmul import declared, with_wide_result
from jaxkern._ops.gemm.reference.quantized_matmul import Options
from lowering import custom_calls, lower, parse
from quantized_oracle import assert_linear, normal, random_weight
from rounding import assert_same

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
PRODUCT = "jaxkern_quantized_matmul"
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.fixture(params=["default", gpu("portable")])
def path(request, monkeypatch):
    """Without clusters, split sums meet in the workspace. Each test compiles its own programs."""
    if request.param == "portable":
        monkeypatch.setenv("JAXKERN_PORTABLE", "1")


def product(implementation, activation="identity"):
    options = {"activation": activation, "precision": "highest", "implementation": implementation}
    return jax.jit(lambda *arrays: jk.inference.linear(*arrays, **options))


def check(M, K, N, group_size, dtype, implementation, bias_dtype=None, activation="identity"):
    x, w = normal((M, K), dtype), random_weight((K, N), group_size)
    bias = None if bias_dtype is None else normal(N, bias_dtype, seed=2)
    assert_linear(product(implementation, activation)(x, w, bias), x, w, bias, activation)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_matches_the_oracle(dtype, implementation):
    x, w, bias = normal((2, 3, 200), dtype), random_weight((200, 48)), normal(48)
    assert_linear(jk.quantized_matmul(x, w, bias, implementation=implementation), x, w, bias)


# Both sides of each tile of tokens, with sums in 1, 2, 4 and 8 parts.
@pytest.mark.gpu
@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(
    ("M", "K", "dtype"),
    [
        (1, 1216, BF16),
        (16, 2048, F16),
        (17, 256, BF16),
        (32, 1024, F16),
        (33, 576, BF16),
        (64, 64, F16),
        (64, 2112, BF16),
        (65, 1096, BF16),
        (128, 520, F16),
        (131, 320, F16),
        (257, 1032, BF16),
        (13, 1100, F32),
        (45, 512, F32),
    ],
)
def test_tiles_and_splits(M, K, dtype, implementation):
    check(M, K, 272, 128, dtype, implementation, F32, "silu")


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("M", "K", "N"), [(3, 128, 77), (17, 1024, 272), (64, 1024, 144), (300, 128, 8)]
)
def test_a_share_of_a_sum_is_not_rounded(M, K, N, dtype, implementation):
    """One GPU splits nothing, so this calls a device's part itself. Integers make it exact."""
    rng = np.random.default_rng(0)
    x, values, bias = (rng.integers(0, 100, shape) for shape in [(M, K), (1, K, N), (1, N)])
    operands = {"x": x.astype(dtype), "values": values.astype(np.int8), "bias": bias.astype(F32)}
    operands["scales"] = np.ones((1, K // 128, N), F32)
    options = Options(None, "identity", "highest")
    wide = with_wide_result(declared("int8", True, False))
    (share,) = jax.jit(lambda xs: pairing.apply(wide, xs, options, implementation, ("out",)))(
        operands
    )
    np.testing.assert_array_equal(share, x @ values[0] + bias)


@pytest.mark.parametrize(
    ("M", "group_size", "dtype"),
    [
        (3, 1, BF16),
        (20, 7, F32),
        gpu(9, 16, F16),
        gpu(16, 32, BF16),
        gpu(40, 32, BF16),
        gpu(5, 33, F32),
        gpu(24, 48, F16),
        gpu(64, 64, BF16),
        gpu(7, 64, F16),
        gpu(100, 32, F16),
        gpu(200, 32, BF16),
        gpu(3, 256, BF16),
        gpu(200, 256, F16),
        gpu(2, 100, BF16),
        gpu(50, 192, F16),
        gpu(50, 10_000, BF16),
    ],
)
def test_group_sizes(M, group_size, dtype, implementation):
    check(M, 576, 80, group_size, dtype, implementation)


# Rows of x and of the weight that start at every offset from an aligned address.
@pytest.mark.parametrize(
    ("M", "K", "N", "dtype"),
    [
        (1, 1, 1, BF16),
        (7, 131, 67, F16),
        gpu(70, 3, 258, BF16),
        gpu(4, 257, 516, F32),
        gpu(30, 70, 255, F32),
        gpu(18, 268, 264, BF16),
        gpu(64, 256, 257, BF16),
        gpu(2, 200, 50_257, BF16),
    ],
)
def test_odd_sizes(M, K, N, dtype, path, implementation):
    check(M, K, N, 128, dtype, implementation, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [384, 512, 1232, 4096, 14_432])
def test_deepspeed_widths(width, implementation):
    check(4, width, 384, 128, F16, implementation)
    check(4, 384, width, 128, F16, implementation)


@pytest.mark.parametrize(
    ("M", "dtype", "bias_dtype", "activation"),
    [
        (257, BF16, None, "identity"),
        gpu(256, BF16, F16, "relu"),
        gpu(300, F16, F32, "gelu"),
        gpu(129, F32, BF16, "identity"),
        gpu(66_000, BF16, None, "gelu_tanh"),
    ],
)
def test_many_tokens(M, dtype, bias_dtype, activation, implementation):
    check(M, 72, 24, 32, dtype, implementation, bias_dtype, activation)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_every_value_is_converted_exactly(dtype, implementation):
    values = (np.arange(256) + 67 * np.arange(64)[:, None]).astype(np.int8)
    w = jk.QuantizedWeight(values, np.ones((1, 256), F32), group_size=64, dtype=dtype)
    out = product(implementation)(np.eye(64, dtype=dtype), w)
    np.testing.assert_array_equal(np.asarray(out, float), values)


def test_float32_tokens_keep_every_bit(implementation):
    x = normal((5, 64)) * np.logspace(-20, 20, 64, dtype=F32)
    w = jk.QuantizedWeight(np.eye(64, dtype="i1"), np.ones((1, 64), F32), group_size=64, dtype=F32)
    np.testing.assert_array_equal(product(implementation)(x, w), x)


@pytest.mark.parametrize(
    ("K", "N", "group_size", "dtype"), [(75, 9, 50, BF16), (80, 9, 50, F32), (256, 16, 128, BF16)]
)
def test_nan_and_infinity_stay_in_their_row_and_column(K, N, group_size, dtype, implementation):
    values, scales = np.ones((K, N), "i1"), np.ones((2, N), F32)
    w = jk.QuantizedWeight(values, scales, group_size=group_size, dtype=dtype)
    x, expected = np.ones((4, K), dtype), np.full((4, N), float(K))
    x[1, 0], x[3, 60], w.scales[1, 4] = np.nan, np.inf, np.nan
    expected[3], expected[1], expected[:, 4] = np.inf, np.nan, np.nan
    np.testing.assert_array_equal(np.asarray(product(implementation)(x, w), float), expected)


def test_a_group_of_zeros(implementation):
    x, weight = normal((4, 256), BF16), normal((256, 32), seed=1)
    weight[:128], weight[:, 5] = 0, 0
    w = jk.quantize(weight, implementation=implementation)
    out = jk.quantized_matmul(x, w, implementation=implementation)
    assert_linear(out, x, w)
    assert not out[:, 5].any()


@pytest.mark.parametrize(
    ("leading", "K", "N"), [((), 9, 5), ((0,), 9, 5), ((3,), 0, 5), ((3,), 9, 0)]
)
def test_one_token_and_empty_arrays(leading, K, N, implementation):
    x, w, bias = normal((*leading, K)), random_weight((K, N), 4), normal(N)
    assert_linear(product(implementation)(x, w, bias), x, w, bias)


@pytest.mark.gpu
@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("M", [16, 64])
def test_repeats_its_bits_and_treats_all_tokens_alike(M, implementation):
    x, w = np.repeat(normal((1, 4096), F16), M, 0), jax.device_put(random_weight((4096, 1024)))
    run = product(implementation)
    outs = np.asarray([run(x, w) for _ in range(4)])
    assert (outs == outs[0, 0]).all()
    assert_linear(outs[0], x, w)


@pytest.mark.parametrize(
    ("M", "K", "N"), [(5, 300, 20), gpu(5, 320, 32), gpu(150, 320, 32), gpu(260, 300, 20)]
)
def test_nested_vmaps_over_different_arguments(M, K, N, implementation):
    x, w, bias = normal((M, K), BF16), random_weight((3, K, N)), normal((2, N))
    run = jax.vmap(jax.vmap(product(implementation), (None, 0, None)), (None, None, 0))
    outs = jax.jit(run)(x, w, bias)
    for i, j in np.ndindex(2, 3):
        assert_linear(outs[i, j], x, jax.tree.map(lambda leaf, j=j: leaf[j], w), bias[i])


def test_scan_over_layers(implementation):
    x, layers = normal((4, 40)), random_weight((3, 40, 40), 16)
    run = product(implementation)
    actual = jax.lax.scan(lambda x, w: (run(x, w), None), x, layers)[0]
    expected = functools.reduce(np.matmul, oracle.dense(layers), x)
    assert_same(actual, expected.astype(F32), F32)


def test_gradient_through_a_frozen_weight(implementation):
    x, w = normal((4, 40)), random_weight((40, 24), 16)
    grad = jax.grad(lambda x: product(implementation)(x, w).sum())(x)
    assert_same(grad, np.tile(oracle.dense(w).sum(1), (4, 1)).astype(F32), F32)


@pytest.mark.host
def test_export_with_the_weight_as_an_argument():
    pytest.importorskip("flatbuffers")
    x, w = normal((4, 40)), random_weight((40, 24), 16)
    exported = jax.export.export(product(None), platforms=["cpu"])(x, w)
    assert_linear(jax.export.deserialize(exported.serialize()).call(x, w), x, w)


@pytest.mark.host
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("split", "K", "group_size", "collectives"),
    [
        ("columns", 50, 16, set()),
        ("rows", 64, 8, {"all-reduce"}),
        ("rows", 64, 32, {"all-reduce"}),
        ("rows", 48, 16, {"all-reduce"}),
        ("rows", 64, 128, {"all-reduce"}),
        # The last group is short, so each device has to know all the scales.
        ("rows", 72, 16, {"all-reduce"}),
        ("rows", 60, 16, {"all-reduce", "all-gather"}),
    ],
)
def test_weight_split_over_devices(kind, split, K, group_size, collectives):
    mesh = jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    x, w = normal((6, K)), random_weight((K, 16), group_size)
    if split == "columns":
        bias, specs = normal(16), [P("data"), P(None, "model"), P(None, "model"), P("model")]
    else:
        bias, specs = (
            None,
            [P("data", "model"), P("model"), P(None if len(w.scales) % 4 else "model")],
        )
    leaves, tree = jax.tree.flatten((x, w, bias))
    placed = tree.unflatten(jax.device_put(leaves, [NamedSharding(mesh, spec) for spec in specs]))
    with jax.set_mesh(mesh):
        compiled = product(None).lower(*placed).compile()
    assert set(re.findall("all-gather|all-reduce|all-to-all", compiled.as_text())) == collectives
    assert_linear(compiled(*placed), x, w, bias)


@pytest.mark.host
def test_split_columns_inside_a_shard_map_over_tokens():
    mesh = jax.make_mesh((2, 4), ("data", "model"), devices=jax.devices("cpu"))
    x, w = normal((6, 50)), random_weight((50, 16), 16)
    run = jax.shard_map(
        jk.quantized_matmul, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
    )
    with jax.set_mesh(mesh):
        out = jax.jit(run)(*jax.device_put((x, w), (P("data"), P(None, "model"))))
    assert_linear(out, x, w)


@pytest.mark.host
@pytest.mark.usefixtures("extension")
class TestLowering:
    def test_few_tokens_make_one_call_and_no_copy(self):
        arguments = normal((2, 8, 200), BF16), random_weight((200, 48)), normal(48)
        text = lower(product("cuda", "silu"), *arguments)
        assert custom_calls(text) == [PRODUCT]
        assert parse(text, PRODUCT) == (
            {"activation": "4 : i64", "group_size": "128 : i64"},
            {
                "x": "1x16x200xbf16",
                "values": "1x200x48xi8",
                "scales": "1x2x48xf32",
                "bias": "1x48xf32",
            },
            {"out": "1x16x48xbf16", "workspace": f"{8 * 16 * 48 * 4}xui8"},
        )
        assert not re.search(r"200x48x(bf16|f32)", text)

    @pytest.mark.parametrize(
        ("dtype", "N", "most"), [(BF16, 8, 256), (F32, 16, 128), (F16, 16, 2048)]
    )
    def test_mapped_tokens_count_toward_dequantizing(self, dtype, N, most):
        mapped, w = jax.vmap(product("cuda"), (0, None)), random_weight((8, N))
        assert custom_calls(lower(mapped, normal((most, 8), dtype), w)) == [PRODUCT]
        text = lower(mapped, normal((most + 1, 8), dtype), w)
        assert custom_calls(text) == ["jaxkern_dequantize"]
        assert text.count("dot_general") == 1

    def test_float64_falls_back(self):
        with jax.enable_x64():
            x, w = normal((4, 40), np.float64), random_weight((40, 24), 16)
            assert_linear(jk.quantized_matmul(x, w), x, w)
            with pytest.warns(jk.FallbackWarning, match="x is float64"):
                assert custom_calls(lower(jk.quantized_matmul, x, w)) == []


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": normal((2, 7))}, ValueError, "but got (8, 4) and (2, 7). Transpose"),
        ({"x": normal(())}, ValueError, "x must have the axes [..., K]"),
        ({"x": np.ones((2, 8), int)}, TypeError, "x must be bfloat16"),
        ({"w": normal((8, 4))}, TypeError, "w must be a QuantizedWeight, but got ndarray"),
        ({"w": random_weight((3, 8, 4))}, ValueError, "Take one layer of a stack"),
        ({"w": jax.tree.map(lambda x: x[:2], random_weight((8, 4), 4))}, ValueError, "scales must"),
        ({"bias": normal(8)}, ValueError, "bias must have the shape (4,)"),
        ({"precision": "best"}, ValueError, "precision must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jk.quantized_matmul(**{"x": normal((2, 8)), "w": random_weight((8, 4))} | changes)
