"""`ragged_dot` and `moe_mlp` with quantized matrices, which run the reference on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import gemm_oracle
import gemm_trial
import jaxkern as jk
import quantized_oracle as oracle
from gemm_trial import BF16, F16, F32, assert_close, cotangent, moe_mlp
from lowering import custom_calls, lower
from meshes import AUTO, EXPLICIT, collectives, make_mesh, place
from quantized_oracle import weight_in
from rounding import assert_same

pytestmark = pytest.mark.host

SWIGLU = {"activation": "silu", "gated": True}
BLOCK = functools.partial(moe_mlp, **SWIGLU)


def quantized(arrays, group_size=32, **kinds):
    shapes = {name: arrays[name].shape for name in kinds}
    seeds = {name: seed for seed, name in enumerate(kinds)}
    return arrays | {x: weight_in(kinds[x], shapes[x], group_size, seeds[x]) for x in kinds}


def is_quantized(x):
    return isinstance(x, jk.QuantizedWeight)


def both_passes(function, arrays):
    """A quantized weight's gradient is that of its scales, if they are floats."""

    def with_floats(floats):
        weights = {
            k: jax.tree.map(lambda x: x, arrays[k]) for k in floats if is_quantized(arrays[k])
        }
        for name, weight in weights.items():
            weight.scales = floats[name]
        return function(**arrays | floats | weights)

    leaves = {k: x.scales if is_quantized(x) else x for k, x in arrays.items()}
    floats = {k: x for k, x in leaves.items() if jnp.issubdtype(x, jnp.floating)}
    out, pull_back = jax.vjp(with_floats, floats)
    out_grad = jnp.zeros_like(out) + cotangent(out)
    return out, pull_back(out_grad)[0]


def exact(function, arrays, out, **options):
    dense = {k: oracle.dense(x) if is_quantized(x) else x for k, x in arrays.items()}
    out, grads = function(dense, cotangent(out), **options)
    for name, w in arrays.items():
        if is_quantized(w):
            terms = grads.pop(name) * dense[name]
            if w.order is not None:
                terms = np.take_along_axis(terms, w.order[..., None], -2)
            if w.format != "mxfp4":
                grads[name] = oracle.scales_grad(w, terms)
    return out, grads


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("int8", F32), ("int4", F32), ("ordered", F16), ("mxfp4", BF16), ("fp8", F32)],
)
def test_ragged_dot(kind, dtype):
    arrays = quantized(gemm_trial.ragged([5, 0, 11], 150, 13, dtype, 3, bias=True), rhs=kind)
    actual = jax.jit(functools.partial(both_passes, jk.ragged_dot))(arrays)
    assert actual[0].dtype == dtype
    assert_close(actual, exact(gemm_oracle.ragged_dot, arrays, actual[0]), dtype, 2)


@pytest.mark.parametrize(
    ("form", "dtype", "kinds"),
    [
        ("pair", F32, {"weight_in": "int4", "weight_up": "int8", "weight_out": "fp8"}),
        ("packed", BF16, {"weight_in": "mxfp4", "weight_out": "mxfp4"}),
        ("packed", F16, {"weight_in": "ordered", "weight_out": "ordered"}),
        ("packed", F32, {"weight_in": "fp8"}),  # A block has columns of both halves.
        ("ungated", F32, {"weight_out": "int8"}),
    ],
)
def test_moe_mlp(form, dtype, kinds):
    arrays = quantized(gemm_trial.experts(30, 40, 70, 3, 2, dtype, form, bias=True), **kinds)
    options = SWIGLU | {"gated": form != "ungated"}
    actual = jax.jit(functools.partial(both_passes, functools.partial(moe_mlp, **options)))(arrays)
    assert_close(actual, exact(gemm_oracle.moe_mlp, arrays, actual[0], **options), dtype, 4)


@pytest.mark.parametrize("chosen", [None, "xla"])
def test_the_backward_pass_keeps_no_float_copy(chosen):
    def large_residuals(function, name, arrays):
        def pull_back(arrays):
            run = functools.partial(function, **arrays, implementation=chosen)
            return jax.vjp(lambda x: run(**{name: x}), arrays[name])[1]

        kept = jax.tree.leaves(jax.eval_shape(pull_back, arrays))
        return {x.dtype.name for x in kept if x.size >= 64 * 64}

    arrays = quantized(gemm_trial.ragged([1, 2], 64, 64, BF16), rhs="int8")
    assert large_residuals(jk.ragged_dot, "lhs", arrays) == {"int8"}
    arrays = gemm_trial.experts(2, 64, 64, 4, 1, BF16, "packed")
    arrays = quantized(arrays, weight_in="int4", weight_out="fp8")
    assert large_residuals(BLOCK, "x", arrays) == {"uint32", "float8_e4m3fn"}


def test_vmap_and_scan_over_layers():
    arrays = gemm_trial.experts(6, 40, 24, 3, 2, F32, "packed")
    stacks = {"weight_in": weight_in("ordered", (2, 3, 40, 48))}
    stacks["weight_out"] = weight_in("mxfp4", (2, 3, 24, 40))

    def layer(weights):
        return BLOCK(**arrays | weights)

    each = [arrays | {k: oracle.dense(w)[i] for k, w in stacks.items()} for i in range(2)]
    expected = F32([gemm_oracle.moe_mlp(x, arrays["x"], **SWIGLU)[0] for x in each])
    assert_same(jax.jit(jax.vmap(layer))(stacks), expected, F32)
    assert_same(jax.lax.map(layer, stacks), expected, F32)


def placed(mesh, arrays, stack, hidden):
    def spec(name, leaf):
        if name in ("x", "experts", "weights"):
            return P()
        if name == "weight_out":
            return P(stack, hidden if leaf.shape[1] % 2 == 0 else None)
        return P(stack, None, hidden) if leaf.ndim > 2 and leaf.shape[2] % 2 == 0 else P(stack)

    specs = {k: [spec(k, leaf) for leaf in jax.tree.leaves(x)] for k, x in arrays.items()}
    return {
        k: jax.tree.structure(x).unflatten(place(mesh, jax.tree.leaves(x), specs[k]))
        for k, x in arrays.items()
    }


@pytest.mark.parametrize(
    ("kind", "form", "W", "first", "second", "stay"),
    [
        (AUTO, "pair", 128, "ordered", "int4", True),
        (EXPLICIT, "pair", 192, "mxfp4", "int4", True),  # A group lies on both devices.
        (AUTO, "packed", 256, "int4", "fp8", False),  # The halves are swapped.
        (EXPLICIT, "packed", 128, "int4", "ordered", False),
        (EXPLICIT, "pair", 100, "fp8", "int8", False),  # The last group is short.
    ],
)
def test_expert_and_tensor_parallelism(kind, form, W, first, second, stay):
    arrays = gemm_trial.experts(4, 40, W, 4, 2, F32, form)
    kinds = {name: first for name in ("weight_in", "weight_up") if name in arrays}
    arrays = quantized(arrays, 64, **kinds, weight_out=second)
    # float16 scales would get float16 gradients.
    arrays = jax.tree.map(lambda x: np.float32(x) if x.dtype == F16 else x, arrays)
    split = placed(make_mesh(kind), arrays, "data", "model")
    compiled = jax.jit(functools.partial(both_passes, BLOCK)).lower(split).compile()
    actual = compiled(split)
    assert_close(actual, exact(gemm_oracle.moe_mlp, arrays, actual[0], **SWIGLU), F32, 4)
    moved = [size for name, size in collectives(compiled.as_text()) if name != "all-reduce"]
    assert (max(moved, default=0) < 4 * 40 * W // 32) == stay


def test_experts_inside_shard_map():
    arrays = gemm_trial.experts(4, 40, 24, 4, 2, F32, "packed")
    arrays, mesh = quantized(arrays, weight_in="ordered", weight_out="fp8"), make_mesh(EXPLICIT)
    specs = {name: P("model") if "weight_" in name else P() for name in arrays}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=P())
    def run(own):
        return BLOCK(**own, axis_name="model")

    out = jax.jit(run)(placed(mesh, arrays, "model", None))
    assert_same(out, F32(exact(gemm_oracle.moe_mlp, arrays, out, **SWIGLU)[0]), F32)


@pytest.mark.parametrize("kind", ["int8", "mxfp4"])
def test_a_gpu_warns_or_raises(kind, extension):
    cause = f"no grouped GEMM kernel reads {kind} weights"
    for function, arrays in [
        (jk.ragged_dot, quantized(gemm_trial.ragged([1, 2], 8, 8, BF16), rhs=kind)),
        (BLOCK, quantized(gemm_trial.experts(2, 8, 8, 2, 1, BF16), weight_out=kind)),
    ]:
        with pytest.warns(jk.FallbackWarning, match=cause):
            assert custom_calls(lower(lambda x, f=function: f(**x), arrays)) == []
        with pytest.raises(ValueError, match=cause):
            lower(lambda x, f=function: f(**x, implementation="cuda"), arrays)


def test_one_matrix_is_no_stack():
    with pytest.raises(ValueError, match=r"\[G, K, N\], but got \(2, 40\) and \(40, 8\)"):
        jk.ragged_dot(np.ones((2, 40), F32), weight_in("int4", (40, 8)), np.array([2]))
