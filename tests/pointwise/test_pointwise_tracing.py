"""Bad arguments to the pointwise operations, calls that no kernel covers, and the custom calls."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
import pointwise_trial as trial
from jaxkern.inference import moe_residual_mix, residual_add_bias
from lowering import custom_calls, lower, parse
from pointwise_trial import ACTIVATIONS, BF16, F32, GATES
from rounding import assert_same

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]

X, HEADS, TIMES = np.ones((3, 8), F32), np.ones((2, 3, 4, 8), F32), np.arange(3)


def gated(*arrays, **options):
    return jk.gated_activation(*arrays, activation="silu", **options)


def unpack(*arrays, **options):
    return jk.rope_qkv(*arrays, heads=2, key_heads=1, **options)


BAD_VALUES = {
    "one of .*\"relu2\", but got 'swish'": lambda: jk.bias_activation(X, activation="swish"),
    "\"clamped_swiglu\", but got 'GELU'": lambda: jk.gated_activation(X, activation="GELU"),
    '"clamped_swiglu" needs a gate': lambda: jk.bias_activation(X, activation="clamped_swiglu"),
    r"bias must have the shape \(8,\)": lambda: jk.bias_activation(X, X, activation="relu"),
    "x must have the axes": lambda: jk.bias_activation(1.0, 1.0, activation="relu"),
    "bias applies only to one array": lambda: gated(X, X, bias=X[0]),
    "gate_first applies only to one array": lambda: gated(X, X, gate_first=True),
    r"up must have the shape \(3, 8\)": lambda: gated(X, X[0]),
    r"must be even.*\(3, 7\)": lambda: gated(X[:, :7]),
    r"last axis of gate, but got \(4,\)": lambda: gated(X, bias=X[0, :4]),
    "rotary_dim must be even .* got 3": lambda: jk.rope(HEADS, TIMES, rotary_dim=3),
    "head size, 8, but got 10": lambda: jk.rope(HEADS, TIMES, rotary_dim=10),
    "head size, 8, but got -2": lambda: jk.rope(HEADS, TIMES, rotary_dim=-2),
    "head size, 7, but got 7": lambda: jk.rope(HEADS[..., :7], TIMES),
    "base must be positive": lambda: jk.rope(HEADS, TIMES, base=0),
    "frequencies replaces base": lambda: jk.rope(HEADS, TIMES, base=5e5, frequencies=X[0, :4]),
    r"frequencies must have the shape \(4,\)": lambda: jk.rope(HEADS, TIMES, frequencies=X[0]),
    r"T = 3, but got the shape \(2, 1\)": lambda: jk.rope(HEADS, [[0], [5]]),
    r"T = 3, but got the shape \(\)": lambda: jk.rope(HEADS, 0),
    "positions must broadcast": lambda: jk.rope(HEADS, [TIMES] * 3),
    r"axes \[..., T, H, D\]": lambda: jk.rope(X, TIMES),
    r"multiple of 6 for heads=2 and key_heads=2": lambda: jk.rope_qkv(X, TIMES, heads=2),
    "heads must be at least 1, but got 0": lambda: jk.rope_qkv(X, TIMES, heads=0),
    "key_heads must be at least 1": lambda: jk.rope_qkv(X, TIMES, heads=4, key_heads=0),
    "groups must be at least 1": lambda: unpack(X, TIMES, groups=-1),
    "divide the 2 query heads and the 1 key": lambda: unpack(X, TIMES, groups=2),
    "head size, 2, but got 4": lambda: unpack(X, TIMES, rotary_dim=4),
    r"T = 3, but got the shape \(2,\)": lambda: unpack(X, TIMES[:2]),
    "qkv must have the axes": lambda: unpack(X[0], TIMES),
    "layout must be .* got 'pre'": lambda: residual_add_bias(X, X, layout="pre"),
    "does not use attention\\.": lambda: residual_add_bias(X, X, X, layout="post_norm"),
    "use attention_bias": lambda: residual_add_bias(X, X, None, X[0], layout="post_norm"),
    "does not use shards": lambda: residual_add_bias(X, X, layout="post_norm", shards=2),
    "shards must be at least 1": lambda: residual_add_bias(X, X, layout="parallel", shards=0),
    "residual must have the shape": lambda: residual_add_bias(X, X[0], layout="parallel"),
    "mlp_output must have the shape": lambda: moe_residual_mix(X, X[0], X[0], X[0]),
    r"per token, \(3, 1\), but got the shape \(3,\)": lambda: moe_residual_mix(X, X, X[0], TIMES),
}
BAD_TYPES = {
    "activation must be one of": lambda: jk.bias_activation(X, activation=jax.nn.relu),
    "x must be bfloat16": lambda: jk.bias_activation(TIMES, activation="relu"),
    "gate_first must be a Python bool": lambda: gated(X, gate_first=1),
    "base must be a Python number": lambda: jk.rope(HEADS, TIMES, base=jnp.float32(100)),
    "rotary_dim must be a Python int": lambda: jk.rope(HEADS, TIMES, rotary_dim=0.5),
    "positions must be .* got bool": lambda: jk.rope(HEADS, TIMES > 0),
    "heads must be a Python int": lambda: jk.rope_qkv(X, TIMES, heads=2.0),
    "shards must be a Python int": lambda: residual_add_bias(X, X, layout="parallel", shards=2.0),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_bad_argument_is_refused_while_tracing(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message):
        jax.eval_shape((BAD_VALUES | BAD_TYPES)[message])


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "cause"),
    [
        (gated, (3, 8), np.float64, "float64"),
        (gated, (1, 2**27), BF16, r"below 2\*\*26"),
        (lambda x: jk.rope(x, TIMES), (3, 1, 8), np.float64, "float64"),
        (lambda x: jk.rope(x, TIMES), (3, 1, 4098), BF16, "head sizes up to 4096"),
        (lambda x: unpack(x, TIMES), (3, 8), np.float64, "qkv is float64"),
        (lambda x: unpack(x, TIMES), (3, 4 * 4098), BF16, "head sizes up to 4096"),
    ],
)
def test_uncovered_call_warns(function, shape, dtype, cause):
    with jax.enable_x64(), pytest.warns(jk.FallbackWarning, match=cause):
        assert custom_calls(lower(function, jax.ShapeDtypeStruct(shape, dtype))) == []


def backward_call(case):
    text = lower(lambda arrays: case.both_passes(arrays, "cuda"), case.arrays)
    return parse(text, f"jaxkern_{case.function}_backward")


@pytest.mark.parametrize(
    ("kind", "names"), [(trial.bias_activation, ACTIVATIONS), (trial.gated, GATES)]
)
def test_activations_keep_their_codes(kind, names):
    for code, name in enumerate(names):
        attributes, _, _ = backward_call(kind((3, 8), BF16, name))
        assert attributes == {"activation": f"{code} : i64"}


def test_packed_buffers():
    attributes, operands, results = backward_call(trial.packed((3, 5), BF16))
    assert attributes == {"activation": "2 : i64", "gate_first": "false"}
    assert operands == {"packed": "3x2x5xbf16", "bias": "1x2x5xf32", "out_grad": "3x5xbf16"}
    assert list(results) == ["packed_grad", "bias_grad", "workspace"]
    _, _, results = backward_call(trial.packed((3, 5), BF16, frozen=("bias",)))
    assert results == {"packed_grad": "3x2x5xbf16", "workspace": "0xui8"}


def test_rope_expands_nothing_and_its_backward_kernel_reads_no_x():
    attributes, operands, results = backward_call(trial.rope(HEADS.shape, BF16, TIMES, F32))
    assert set(attributes) == {"base", "interleaved", "rotary_dim"}
    assert operands == {
        "out_grad": "2x3x4x8xbf16",
        "positions": "1x3xi32",
        "frequencies": "1x1x4xf32",
    }
    assert results == {"x_grad": "2x3x4x8xbf16"}


def test_rope_qkv_moves_nothing_outside_its_kernels():
    case = trial.rope_qkv((2, 3), (4, 2, 8), BF16, TIMES, groups=2)
    text = lower(lambda arrays: case.both_passes(arrays, "cuda"), case.arrays)
    assert re.findall("slice|concatenate|transpose |pad", text) == []
    _, operands, results = parse(text, "jaxkern_rope_qkv_backward")
    parts = {"query_grad": "2x3x2x2x8xbf16", "key_grad": "2x3x2x1x8xbf16"}
    assert operands == parts | {"value_grad": "2x3x2x1x8xbf16", "positions": "1x3xi32"}
    assert results == {"qkv_grad": "2x3x2x4x8xbf16"}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("set_mesh", [False, True])
@pytest.mark.parametrize("width", [8, 6], ids=["stays-split", "gathered"])
def test_split_halves_are_paired(kind, set_mesh, width):
    mesh = jax.make_mesh((4,), ("model",), (kind,), devices=jax.devices("cpu")[:4])
    x, bias = (trial.packed((3, width), F32).arrays[name] for name in ("gate", "bias"))
    grad = jax.jit(jax.grad(lambda x, bias: gated(x, bias=bias).sum(), (0, 1)))
    expected = grad(x, bias)
    shardings = (NamedSharding(mesh, P(None, "model")), NamedSharding(mesh, P("model")))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        assert_same(grad(*jax.device_put((x, bias), shardings)), expected, F32)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_the_result_of_split_halves_stays_split(kind):
    mesh = jax.make_mesh((4,), ("model",), (kind,), devices=jax.devices("cpu")[:4])
    x = jax.device_put(np.ones((3, 32), F32), NamedSharding(mesh, P(None, "model")))
    compiled = jax.jit(gated).lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    assert compiled(x).sharding.is_equivalent_to(x.sharding, 2)
