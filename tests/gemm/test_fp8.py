"""`fp8=True` in `linear`, `mlp` and `ragged_dot`."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fp8_oracle as oracle
import gemm_trial
import jaxkern as jk
from fp8_trial import SWIGLU, assert_rounds_alike, assert_shows, differentiated, exact, layer
from gemm_trial import BF16, F16, F32, assert_close, cotangent, error
from lowering import custom_calls, lower
from meshes import AUTO, EXPLICIT, collectives, make_mesh, place
from quantized_oracle import normal, weight_in
from random_seeds import each_seed

pytestmark = pytest.mark.host

linear = jax.jit(functools.partial(jk.linear, fp8=True))
linear_passes, ragged_passes = differentiated(jk.linear), differentiated(jk.ragged_dot)


def placed(mesh, arrays, specs):
    return {name: place(mesh, [x], [specs.get(name, P())])[0] for name, x in arrays.items()}


@each_seed(3, without_gpu=3)
def test_random_products(seed):
    rng, dtype = np.random.default_rng(seed), (BF16, F16, F32)[seed % 3]
    chosen = (None, "xla")[seed % 2]
    arrays = layer(*rng.integers(1, 400, 3).tolist(), dtype, seed)
    out, grads = actual = differentiated(jk.linear, implementation=chosen)(arrays)
    assert [out.dtype, *(grads[x].dtype for x in arrays)] == [dtype, dtype, dtype, F32]
    assert_close(actual, exact(oracle.linear, arrays, out), dtype, 1)


def test_an_activation_and_a_float32_weight():
    arrays = layer(140, 150, 130, BF16) | {"weight": normal((150, 130)) / 12}
    actual = differentiated(jk.linear, activation="gelu")(arrays)
    assert actual[1]["weight"].dtype == F32
    assert_rounds_alike(actual, exact(oracle.linear, arrays, actual[0], activation="gelu"))


@pytest.mark.parametrize(
    ("form", "dtype", "chosen"),
    [("pair", BF16, None), ("packed", F32, "xla"), ("ungated", F16, None)],
)
def test_mlp(form, dtype, chosen):
    arrays = gemm_trial.dense(150, 140, 131, dtype, form, bias=True, N=133)
    options = SWIGLU | {"gated": form != "ungated"}
    actual = differentiated(gemm_trial.mlp, implementation=chosen, **options)(arrays)
    assert_rounds_alike(actual, exact(oracle.moe_mlp, arrays, actual[0], **options))


@pytest.mark.parametrize(
    ("dtype", "result", "chosen"), [(F32, None, None), (BF16, F32, "xla"), (F16, F32, None)]
)
def test_a_groups_runs_start_at_its_first_row_and_the_rest_reaches_nothing(dtype, result, chosen):
    arrays = gemm_trial.ragged([5, 0, 300, 128, 1, 131], 130, 20, dtype, rest=9, bias=True)
    arrays["lhs"][-9:] = np.nan
    options = {"preferred_element_type": result, "implementation": chosen}

    spoil = jax.custom_vjp(lambda out: out)
    spoil.defvjp(lambda out: (out, None), lambda _, grad: (grad.at[-9:].set(np.inf),))
    actual = differentiated(lambda **x: spoil(jk.ragged_dot(**x)), **options)(arrays)
    assert_close(actual, exact(oracle.ragged_dot, arrays, actual[0]), dtype, 1)


def test_bad_sizes_give_nan():
    arrays = gemm_trial.ragged([3, 4], 8, 8, F32)
    for sizes in ([-1, 4], [5, 3]):
        results = ragged_passes(arrays | {"group_sizes": np.int32(sizes)})
        assert all(np.isnan(x).all() for x in jax.tree.leaves(results))


def test_many_small_groups_cost_no_more_than_without_fp8():
    def largest(fp8):
        def loss(lhs, rhs):
            return jnp.square(jk.ragged_dot(lhs, rhs, np.full(64, 8), fp8=fp8)).sum()

        text = (
            jax.jit(jax.grad(loss, (0, 1))).lower(normal((512, 16)), normal((64, 16, 8))).as_text()
        )
        shapes = re.findall(r"tensor<([\dx]+)xf32>", text)
        return max(math.prod(map(int, shape.split("x"))) for shape in shapes)

    assert largest(True) == largest(False)


def test_the_error_on_normal_inputs():
    x, weight = normal((256, 512), BF16), normal((512, 256), BF16, 1)
    out, grads = linear_passes({"x": x, "weight": weight})
    x, weight, grad = (y.astype(float) for y in (x, weight, cotangent(out)))
    errors = (
        error(out, x @ weight),
        error(grads["x"], grad @ weight.T),
        error(grads["weight"], x.T @ grad),
    )
    assert 0.03 < min(errors) <= max(errors) < 0.045


def test_a_scale_of_zero():
    arrays = {"x": F32([[0], [1]]) * np.ones(16, np.float32), "weight": np.ones((16, 4), F32)}
    out, grads = linear_passes(arrays)
    np.testing.assert_allclose(out, [[0] * 4, [16] * 4], rtol=1e-6)
    assert all(np.isfinite(x).all() for x in grads.values())
    assert not any(
        x.any() for x in jax.tree.leaves(linear_passes(jax.tree.map(np.zeros_like, arrays)))
    )


def test_an_outlier_spoils_only_its_own_run():
    x, weight = normal((4, 1024)), normal((1024, 64), seed=1)
    x[0, 200], weight[200] = 1e6, 0
    own_run = np.arange(1024)[:, None] // 128 == 1
    assert error(linear(x, weight)[1:], x[1:] @ weight) < 0.045
    assert error(linear(x, weight * ~own_run)[0], x[0] @ (weight * ~own_run)) < 0.045
    assert error(linear(x, weight * own_run)[0], x[0] @ (weight * own_run)) > 0.2


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_shows(bad):
    assert_shows(bad, linear_passes)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_any_magnitude(size):
    arrays = layer(130, 130, 130)
    arrays["x"] *= size
    arrays["weight"] /= size
    assert_close(actual := linear_passes(arrays), exact(oracle.linear, arrays, actual[0]), F32, 1)


def test_every_code_and_tie_rounds_as_in_quantize():
    codes = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(F32)
    ties = (codes[1:] + codes[:-1]) / 2
    weight = np.stack([ties, np.nextafter(ties, 0), -np.nextafter(ties, 448), codes[1:]])
    out = linear(448 * np.eye(4, dtype=F32), weight)
    np.testing.assert_array_equal(out, 448 * oracle.rounded(weight, 128, 128))
    np.testing.assert_array_equal(out, 448 * jk.dequantize(jk.quantize(weight, format="fp8")))


def test_a_quantized_weight_keeps_its_codes():
    weight = weight_in("fp8", (150, 140))
    # No code is 448, so new scales would change them all.
    weight.values = weight.values.astype(F32).clip(-320, 320).astype(weight.values.dtype)
    stack = jax.tree.map(lambda x: np.stack([x, x]), weight)
    dense = gemm_trial.dense(9, 150, 70, F32, "packed")
    for function, expected, arrays, options in [
        (jk.linear, oracle.linear, layer(9, 150, 140) | {"weight": weight}, {}),
        (gemm_trial.mlp, oracle.moe_mlp, dense | {"weight_in": weight}, SWIGLU),
        (
            jk.ragged_dot,
            oracle.ragged_dot,
            gemm_trial.ragged([4, 5], 150, 140, F32) | {"rhs": stack},
            {},
        ),
    ]:
        actual = differentiated(function, **options)(arrays)
        assert_rounds_alike(actual, exact(expected, arrays, actual[0], **options), 1e-4)


@pytest.mark.parametrize("sizes", [(0, 8, 4), (3, 0, 4), (3, 8, 0)])
def test_empty_arrays(sizes):
    arrays = layer(*sizes)
    out, grads = differentiated(jk.linear, implementation="cuda")(arrays)
    np.testing.assert_array_equal(out, np.tile(arrays["bias"], (sizes[0], 1)))
    assert not grads["x"].any() and not grads["weight"].any()
    out, grads = ragged_passes(gemm_trial.ragged([sizes[0], 0], *sizes[1:], F32))
    assert not any(x.any() for x in (out, *grads.values()))


@pytest.mark.parametrize("chosen", [None, "xla"])
def test_vmap(chosen):
    x, weight = normal((2, 70, 130)), normal((2, 130, 8), seed=1)
    f = functools.partial(jk.linear, fp8=True, implementation=chosen)
    grad = cotangent(jax.ShapeDtypeStruct((70, 8), F32))

    def loss(x, weight):
        return (f(x, weight) * grad).sum()

    @jax.jit
    def run(x, weight):
        every_pair = jax.vmap(jax.vmap(f, (0, None)), (None, 0))(x, weight)
        each = jax.vmap(jax.grad(loss, 1), (0, None))(x, weight[0])
        shared = jax.grad(lambda w: jax.vmap(loss, (0, None))(x, w).sum())(weight[0])
        return every_pair, each, shared

    expected = (
        [[oracle.times(y, w) for y in x] for w in oracle.matrices(weight, F32)],
        [oracle.over_tokens(y, grad) for y in x],
        oracle.over_tokens(np.vstack(x), np.vstack([grad, grad])),
    )
    assert max(map(error, run(x, weight), map(np.array, expected))) < 1e-6


@pytest.mark.parametrize("chosen", [None, "xla"])
def test_checkpoint_in_scan_under_strict_promotion(chosen):
    def scanned(x, weight, **options):
        step = jax.checkpoint(lambda _, w: (None, jk.linear(x, w, **options)))
        return jax.lax.scan(step, None, weight[None])[1][0]

    arrays = {"x": normal((9, 130), BF16), "weight": normal((130, 16), BF16, 1)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = differentiated(scanned, implementation=chosen)(arrays)
    assert_close(actual, exact(oracle.linear, arrays, actual[0]), BF16, 1)


def test_forward_mode_and_second_derivatives_pass_through_the_rounding():
    x, weight, change = normal((4, 20)), normal((20, 8), seed=1), normal((4, 20), seed=2)
    (matrix,), f = oracle.matrices(weight, F32), functools.partial(linear, weight=weight)
    assert error(jax.jvp(f, (x,), (change,))[1], change @ matrix) < 1e-6
    hessian = jax.jit(jax.hessian(lambda x: jnp.square(f(x)).sum() / 2))(x[0])
    assert error(hessian, matrix @ matrix.T) < 1e-6


def test_export_with_symbolic_sizes():
    def grads(x, weight):
        return jax.grad(lambda *xs: linear(*xs).sum(), (0, 1))(x, weight)

    M, K = jax.export.symbolic_shape("M, K")
    forms = [jax.ShapeDtypeStruct(shape, F32) for shape in ((M, K), (K, 8))]
    x, weight = normal((130, 140)), normal((140, 8), seed=1)
    actual = jax.export.export(jax.jit(grads), platforms=["cpu"])(*forms).call(x, weight)
    expected = oracle.linear({"x": x, "weight": weight}, np.ones((130, 8)))[1]
    assert max(map(error, actual, expected.values())) < 1e-6


@pytest.mark.parametrize(
    ("kind", "chosen", "x", "weight"),
    [
        (AUTO, None, P("data", "model"), P("model")),
        (AUTO, "xla", P("data"), P(None, "model")),
        (EXPLICIT, None, P("data"), P("data", "model")),
        (EXPLICIT, "xla", P("data", "model"), P("model")),
    ],
)
def test_shards_of_whole_blocks_round_as_one_device(kind, chosen, x, weight):
    arrays = layer(256, 256, 256)
    split = placed(make_mesh(kind), arrays, {"x": x, "weight": weight})
    actual = differentiated(jk.linear, implementation=chosen)(split)
    assert_close(actual, exact(oracle.linear, arrays, actual[0]), F32, 1)


@pytest.mark.parametrize(
    ("kind", "form"), [(AUTO, "pair"), (EXPLICIT, "pair"), (EXPLICIT, "packed")]
)
def test_a_tensor_parallel_mlp(kind, form):
    arrays = gemm_trial.dense(256, 24, 256, F32, form, bias=True)
    specs = dict.fromkeys(("weight_in", "weight_up"), P(None, "model"))
    specs |= dict.fromkeys(("bias_in", "bias_up"), P("model"))
    split = placed(make_mesh(kind), arrays, specs | {"x": P("data"), "weight_out": P("model")})
    compiled = differentiated(gemm_trial.mlp, **SWIGLU).lower(split).compile()
    actual = compiled(split)
    assert_rounds_alike(actual, exact(oracle.moe_mlp, arrays, actual[0], **SWIGLU))
    if form == "pair":
        assert {name for name, _ in collectives(compiled.as_text())} == {"all-reduce"}


def test_ragged_dot_inside_shard_map():
    arrays, mesh = gemm_trial.ragged([140, 7], 16, 256, F32), make_mesh(EXPLICIT)
    specs = {"lhs": P(), "rhs": P(None, None, "model"), "group_sizes": P()}

    def run(lhs, rhs, group_sizes, **options):
        own = functools.partial(jk.ragged_dot, **options)
        mapped = jax.shard_map(
            own, mesh=mesh, in_specs=tuple(specs.values()), out_specs=P(None, "model")
        )
        return mapped(lhs, rhs, group_sizes)

    actual = differentiated(run, implementation="xla")(placed(mesh, arrays, specs))
    assert_close(actual, exact(oracle.ragged_dot, arrays, actual[0]), F32, 1)


CALLS = {
    "linear": (jk.linear, layer(8, 8, 8, BF16), "weight"),
    "mlp": (
        functools.partial(gemm_trial.mlp, **SWIGLU),
        gemm_trial.dense(8, 8, 8, BF16),
        "weight_out",
    ),
    "ragged_dot": (jk.ragged_dot, gemm_trial.ragged([3, 5], 8, 8, BF16), "rhs"),
    "moe_mlp": (
        functools.partial(gemm_trial.moe_mlp, **SWIGLU),
        gemm_trial.experts(8, 8, 8, 2, 1, BF16),
        "weight_in",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_without_the_kernels_warns_or_raises(name, extension, monkeypatch):
    function, arrays, weight = CALLS[name]

    def grad(chosen, w):
        def loss(w):
            return function(**arrays | {weight: w}, fp8=True, implementation=chosen).sum()

        return jax.grad(loss)(w)

    monkeypatch.setenv("JAXKERN_PORTABLE", "1")
    cause = f"jaxkern.{name} .*: the fp8 kernels need a GPU of compute capability 9.0"
    with pytest.warns(jk.FallbackWarning, match=cause) as caught:
        assert custom_calls(lower(functools.partial(grad, None), arrays[weight])) == []
    assert len(caught) == 1
    with pytest.raises(ValueError, match=cause):
        lower(functools.partial(grad, "cuda"), arrays[weight])
    assert custom_calls(lower(functools.partial(grad, "xla"), arrays[weight])) == []


@pytest.mark.parametrize("name", CALLS)
def test_refusals(name):
    function, arrays, weight = CALLS[name]
    with pytest.raises(ValueError, match=r"no precision, but got 'highest'. Pass precision=None"):
        function(**arrays, fp8=True, precision="highest")
    with pytest.raises(ValueError, match=f'{weight} is int8. Quantize it with format="fp8"'):
        function(**arrays | {weight: weight_in("int8", arrays[weight].shape)}, fp8=True)
    with pytest.raises(TypeError, match="fp8 must be a Python bool"):
        function(**arrays, fp8="e4m3")
    for key in arrays.keys() - {"experts", "group_sizes"}:
        wide = arrays | {key: arrays[key].astype(float)}
        with (
            jax.enable_x64(),
            pytest.raises(TypeError, match=f"{key.replace('_up', '_in')} is float64. Use float32"),
        ):
            function(**wide, fp8=True)
