"""`selfatt_qk`, `encdec_qk`, `selfatt_valatt` and `encdec_valatt`, with their gradients."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import interleaved_oracle as oracle
import jaxkern as jk
from lowering import custom_calls, lower, parse
from rounding import EXACT_ROUNDING, assert_accurate, assert_same

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
ARGUMENTS = {
    "selfatt_qk": ("qkv",),
    "encdec_qk": ("q", "kv"),
    "selfatt_valatt": ("qkv", "weights"),
    "encdec_valatt": ("kv", "weights"),
}
every_function = pytest.mark.parametrize("function", ARGUMENTS)
every_arithmetic = pytest.mark.parametrize(
    ("dtype", "precision"),
    [(BF16, None), (F16, None), (F32, None), (F32, "highest")],
    ids=["bfloat16", "float16", "tf32", "float32"],
)


def inputs(function, T=6, S=7, D=5, B=2, H=3, dtype=F32, leading=()):
    """The arguments and `out_grad`. Self-attention has `S` queries."""
    T = S if function.startswith("self") else T
    shapes = {
        "q": (T, B, H * D),
        "kv": (S, B, H * 2 * D),
        "qkv": (S, B, H * 3 * D),
        "weights": (B * H, T, S),
    }
    shapes["out_grad"] = shapes["weights" if function.endswith("qk") else "q"]
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal((*leading, *shapes[name]), np.float32).astype(dtype)
        for name in (*ARGUMENTS[function], "out_grad")
    }


def both_passes(function, arrays, heads=3, **options):
    """`out`, and each argument's gradient under its name."""
    names = ARGUMENTS[function]
    bound = functools.partial(getattr(jk.interleaved, function), heads=heads, **options)
    out, vjp = jax.vjp(bound, *(arrays[name] for name in names))
    return {"out": out} | dict(zip(names, vjp(arrays["out_grad"]), strict=True))


def run(function, arrays, **options):
    return jax.device_get(jax.jit(functools.partial(both_passes, function, **options))(arrays))


def round_to_tf32(x):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(mantissa.astype(F16).astype(F32), exponent)


def assert_results(function, arrays, heads, actual, is_tf32=False):
    dtype, given = arrays["out_grad"].dtype, arrays
    if is_tf32:
        # TF32 has the mantissa of float16, and every operand of a product is an input.
        dtype, given = F16, jax.tree.map(round_to_tf32, arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        plain = functools.partial(both_passes, function, heads=heads, implementation="xla")
        reference = jax.jit(plain, compiler_options=EXACT_ROUNDING)(given)
    for name, exact in oracle.products(function, arrays, heads).items():
        assert_accurate(name, actual[name], reference[name], exact, dtype)
        assert not np.asarray(actual[name])[exact.terms == 0].any(), f"unused parts of {name}"


def check(function, implementation, dtype, precision=None, H=3, **sizes):
    arrays = inputs(function, H=H, dtype=dtype, **sizes)
    actual = run(function, arrays, heads=H, precision=precision, implementation=implementation)
    assert_results(function, arrays, H, actual, is_tf32=dtype == F32 and precision is None)


@every_function
@every_arithmetic
def test_mxnet_shapes(function, dtype, precision, implementation):
    check(function, implementation, dtype, precision, T=7, S=7, D=5, B=2, H=3)


def test_layout_by_hand(implementation):
    # One token and two sequences, of two heads of size 4. Each part repeats one number.
    qkv = np.arange(12, dtype=F16).repeat(4).reshape(1, 2, 24)
    options = {"heads": 2, "implementation": implementation}
    scores = jk.interleaved.selfatt_qk(qkv, **options)
    np.testing.assert_array_equal(scores.ravel(), [0, 24, 84, 180])
    out = jk.interleaved.selfatt_valatt(qkv, scores, **options)
    np.testing.assert_array_equal(out[0, :, ::4], [[0, 120], [672, 1980]])


# Tiles are 128 rows by 64 columns, in strips of four, and sum 128 bytes at a step. Up to two steps
# stay in shared memory. Rows are aligned if they are a multiple of 16 bytes.
EDGES = [
    (1, 1, 1),
    (1, 264, 8),
    (15, 17, 31),
    (33, 32, 33),
    (63, 65, 64),
    (64, 64, 65),
    (127, 129, 63),
    (128, 128, 128),
    (129, 120, 136),
    (197, 197, 72),
    (255, 257, 32),
    (257, 256, 129),
    (392, 520, 40),
    (70, 68, 260),
]


@pytest.mark.gpu
@pytest.mark.parametrize("function", ["encdec_qk", "encdec_valatt"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bfloat16", "tf32"])
@pytest.mark.parametrize(("T", "S", "D"), EDGES)
def test_tile_edges(function, dtype, T, S, D, implementation):
    check(function, implementation, dtype, T=T, S=S, D=D, B=1, H=2)


@pytest.mark.gpu
@every_function
@every_arithmetic
def test_several_tiles(function, dtype, precision, implementation):
    T, S, D = (200, 264, 64) if function.startswith("self") else (131, 197, 81)
    check(function, implementation, dtype, precision, T=T, S=S, D=D, H=2)


@pytest.mark.gpu
@pytest.mark.parametrize("function", ["selfatt_qk", "encdec_valatt"])
def test_more_than_65535_heads_in_a_batch(function, implementation):
    check(function, implementation, BF16, T=3, S=2, D=8, B=22_000)


@pytest.mark.gpu
@pytest.mark.parametrize("function", ["selfatt_qk", "selfatt_valatt"])
def test_same_bits_on_every_run(function, implementation):
    arrays = inputs(function, S=512, D=64, B=8, dtype=BF16)
    program = jax.jit(functools.partial(both_passes, function, implementation=implementation))
    first, *others = (jax.device_get(program(arrays)) for _ in range(4))
    for other in others:
        assert all(np.array_equal(other[name], x) for name, x in first.items())
    assert_results(function, arrays, 3, first)


@pytest.mark.parametrize("function", ["selfatt_qk", "encdec_valatt"])
@pytest.mark.parametrize("D", [5, 8])
def test_nan_in_an_unused_part_reaches_nothing(function, D, implementation):
    arrays = inputs(function, D=D, dtype=BF16)
    expected = run(function, arrays, implementation=implementation)
    name, unused = ("qkv", 2) if function == "selfatt_qk" else ("kv", 0)
    arrays[name].reshape(7, 2, 3, -1, D)[..., unused, :] = np.nan
    assert_same(run(function, arrays, implementation=implementation), expected, BF16)


@pytest.mark.parametrize("function", ["encdec_qk", "selfatt_valatt"])
def test_leading_axes(function, implementation):
    arrays = inputs(function, dtype=F16, leading=(2, 3))
    actual = jax.device_get(run(function, arrays, implementation=implementation))
    own, results = jax.tree.map(lambda x: x[1, 1], (arrays, actual))
    assert_results(function, own, 3, results)


@pytest.mark.parametrize("function", ["encdec_qk", "encdec_valatt"])
@pytest.mark.parametrize("axis", "TSDB")
def test_empty_axes(function, axis, implementation):
    arrays = inputs(function, **{axis: 0})
    actual = run(function, arrays, implementation=implementation)
    arrays["out"] = arrays.pop("out_grad")
    assert_same(actual, jax.tree.map(np.zeros_like, arrays), F32)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements(implementation):
    # Scores cross that size at sequence 8,192, and the projection in its last tokens.
    count, heads, picked = 8_200, 16, (0, 8_191, 8_192, 8_199)

    def grow(x):
        # A period that is no power of two shows an index that wrapped.
        factor = (1 + jnp.arange(count) % 251 / 128)[:, None, None]
        if len(x) == heads:
            return (x * factor[..., None]).astype(BF16).reshape(-1, *x.shape[1:])
        return (x * factor.swapaxes(0, 1)).astype(BF16)

    def pick(x):
        if len(x) == count * heads:
            return jnp.concatenate([x[i * heads : (i + 1) * heads] for i in picked])
        return jnp.stack([x[:, i] for i in picked], 1)

    def sample(function, arrays):
        arrays = jax.lax.optimization_barrier(jax.tree.map(grow, arrays))
        results = both_passes(function, arrays, heads, implementation=implementation)
        return jax.tree.map(pick, (arrays, results))

    for function in ("selfatt_qk", "selfatt_valatt"):
        one = inputs(function, S=128, D=48, B=1, H=heads)
        arrays, actual = jax.device_get(jax.jit(sample, static_argnums=0)(function, one))
        assert_results(function, arrays, heads, actual)


@pytest.mark.host
@pytest.mark.parametrize("function", ["selfatt_qk", "encdec_valatt"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("packed", [P(None, "data", "model"), P(None, None, "model"), P()], ids=str)
def test_sequences_and_heads_over_devices(function, kind, packed):
    arrays = inputs(function, H=4)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    first, *rest = ARGUMENTS[function]
    specs = {first: packed} | dict.fromkeys(rest, P(("data", "model")))
    placed = {
        name: jax.device_put(arrays[name], NamedSharding(mesh, x)) for name, x in specs.items()
    }

    @jax.jit
    def results(arguments):
        bound = functools.partial(getattr(jk.interleaved, function), heads=4)
        out, vjp = jax.vjp(lambda given: bound(**given), arguments)
        return out, vjp(jnp.cos(out))

    assert_same(results(placed), results({name: arrays[name] for name in specs}), F32)


@pytest.mark.host
@pytest.mark.usefixtures("extension")
class TestLowering:
    @every_function
    def test_two_custom_calls_and_no_copy(self, function):
        arrays = inputs(function, dtype=BF16, leading=(4,))
        text = lower(jax.vmap(functools.partial(both_passes, function)), arrays)
        prefix = f"jaxkern_interleaved_{'scores' if function.endswith('qk') else 'values'}"
        assert custom_calls(text) == [f"{prefix}_forward", f"{prefix}_backward"]
        # The last only puts back an axis of size 1 in the gradient of `q`.
        allowed = {"custom_call", "reshape", "broadcast_in_dim"}
        assert set(re.findall(r"stablehlo\.(\w+)", text)) <= allowed
        parts = 3 if function.startswith("self") else 2
        assert parse(text, f"{prefix}_backward")[2]["packed_grad"] == f"4x7x2x3x{parts}x5xbf16"

    @pytest.mark.parametrize(("argument", "result"), [(0, "packed_grad"), (1, "weights_grad")])
    def test_unused_gradient_is_left_out(self, argument, result):
        arrays = inputs("encdec_valatt")
        grad = jax.grad(lambda *xs: jk.interleaved.encdec_valatt(*xs, heads=3).sum(), argument)
        text = lower(grad, arrays["kv"], arrays["weights"])
        assert list(parse(text, "jaxkern_interleaved_values_backward")[2]) == [result]

    @pytest.mark.parametrize(
        ("default", "precision", "expected"),
        [
            (None, None, "false"),
            (None, "highest", "true"),
            ("highest", None, "true"),
            ("highest", "tensorfloat32", "false"),
        ],
    )
    def test_precision_reaches_both_passes(self, default, precision, expected):
        def function(arrays):
            with jax.default_matmul_precision(default):
                return both_passes("selfatt_qk", arrays, precision=precision)

        text = lower(function, inputs("selfatt_qk"))
        attributes = [parse(text, name)[0] for name in custom_calls(text)]
        assert attributes == [{"highest_precision": expected}] * 2

    def test_float64_runs_the_reference_with_a_warning(self):
        with jax.enable_x64():
            arrays = inputs("encdec_qk", dtype=np.float64)
            with pytest.warns(jk.FallbackWarning, match="encdec_qk.*float64") as caught:
                text = lower(functools.partial(both_passes, "encdec_qk"), arrays)
            assert (custom_calls(text), len(caught)) == ([], 1)
            assert_results("encdec_qk", arrays, 3, run("encdec_qk", arrays))


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


BAD = [
    ("selfatt_qk", {"heads": 4}, ValueError, r"multiple of 12 for heads=4.*\(7, 2, 45\)"),
    ("selfatt_qk", {"heads": 0}, ValueError, "heads must be at least 1, but got 0"),
    ("selfatt_qk", {"heads": 3.0}, TypeError, "heads must be a Python int"),
    ("selfatt_qk", {"qkv": ones(7, 45)}, ValueError, r"qkv must have the axes.*\(7, 45\)"),
    ("selfatt_qk", {"qkv": ones(7, 2, 45, dtype=int)}, TypeError, "qkv must be bfloat16"),
    ("selfatt_qk", {"precision": "best"}, ValueError, "precision must be.*'best'"),
    ("encdec_qk", {"kv": ones(7, 2, 33)}, ValueError, r"last axis of kv.*multiple of 6"),
    ("encdec_qk", {"kv": ones(7, 2, 36)}, ValueError, r"kv must have the shape \(7, 2, 30\)"),
    ("encdec_qk", {"kv": ones(7, 1, 30)}, ValueError, r"kv must have the shape \(7, 2, 30\)"),
    ("encdec_qk", {"q": ones(6, 2, 15, dtype=F16)}, TypeError, "dtype of q, float16.*float32"),
    ("selfatt_valatt", {"weights": ones(6, 6, 7)}, ValueError, r"the shape \(6, 7, 7\)"),
    ("encdec_valatt", {"weights": ones(6, 6, 8)}, ValueError, r"the shape \(6, 6, 7\)"),
    ("encdec_valatt", {"weights": ones(2, 3, 6, 7)}, ValueError, r"the shape \(6, 6, 7\)"),
    ("encdec_valatt", {"weights": ones(7)}, ValueError, "weights must have the axes"),
    ("encdec_valatt", {"weights": ones(6, 6, 7, dtype=BF16)}, TypeError, "the dtype of kv"),
]


@pytest.mark.host
@pytest.mark.parametrize(("function", "changes", "error", "message"), BAD)
def test_bad_arguments_are_refused(function, changes, error, message):
    valid = {name: inputs(function)[name] for name in ARGUMENTS[function]} | {"heads": 3}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: getattr(jk.interleaved, function)(**valid | changes))
