"""`ragged_dot` and `moe_mlp` with quantized matrices."""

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

SWIGLU = {"activation": "silu", "gated": True}
BLOCK = functools.partial(moe_mlp, **SWIGLU)
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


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


def ragged_dot(implementation):
    return functools.partial(jk.ragged_dot, precision="highest", implementation=implementation)


@pytest.mark.parametrize(
    ("kind", "sizes", "K", "N", "dtype"),
    [
        ("int8", [5, 0, 11], 150, 13, F32),
        ("int4", [5, 0, 11], 152, 24, F32),
        ("ordered", [5, 0, 11], 152, 24, F16),
        ("mxfp4", [5, 0, 11], 128, 16, BF16),
        ("fp8", [5, 0, 11], 152, 136, F32),
        gpu("int8", [70, 1, 64], 512, 144, BF16),
        gpu("int4", [300, 1], 64, 24, BF16),
    ],
)
def test_ragged_dot(kind, sizes, K, N, dtype, implementation):
    arrays = quantized(gemm_trial.ragged(sizes, K, N, dtype, 3, bias=True), rhs=kind)
    actual = jax.jit(functools.partial(both_passes, ragged_dot(implementation)))(arrays)
    assert actual[0].dtype == dtype
    assert_close(actual, exact(gemm_oracle.ragged_dot, arrays, actual[0]), dtype, 2)


@pytest.mark.parametrize("groups", [gpu(31), gpu(32), 70])
def test_any_sizes_of_many_groups(groups, kernel_path, implementation):
    """A warp takes the sizes 32 at a time, and the rows past the last group count as one more."""
    rng = np.random.default_rng(groups)
    x, w = oracle.normal((200, 256), BF16), weight_in("mxfp4", (groups, 256, 16))
    dense, run = oracle.dense(w), jax.jit(ragged_dot(implementation))
    each = rng.multinomial(170, rng.dirichlet(np.full(groups, 0.3)))
    for sizes in [each, 0 * each, np.ones_like(each), 200 * np.eye(groups, dtype=int)[-1]]:
        owners, expected = np.repeat(np.arange(groups), sizes), np.zeros((200, 16))
        expected[: len(owners)] = np.einsum("mk,mkn->mn", F32(x[: len(owners)]), dense[owners])
        assert_same(run(x, w, sizes.astype(np.int32)), expected.astype(BF16), BF16)
    for bad in (-1, 201, 2**31 - 1):
        assert np.isnan(run(x, w, np.int32([*each[1:], bad]))).all()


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
@pytest.mark.parametrize(("T", "W"), [(30, 72), gpu(200, 70)])
def test_moe_mlp(form, dtype, kinds, T, W, implementation):
    arrays = quantized(gemm_trial.experts(T, 40, W, 3, 2, dtype, form, bias=True), **kinds)
    options = SWIGLU | {"gated": form != "ungated"}
    block = functools.partial(
        moe_mlp, **options, precision="highest", implementation=implementation
    )
    actual = jax.jit(functools.partial(both_passes, block))(arrays)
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


def test_vmap_and_scan_over_layers(implementation):
    arrays = gemm_trial.experts(6, 40, 24, 3, 2, F32, "packed")
    stacks = {"weight_in": weight_in("ordered", (2, 3, 40, 48))}
    stacks["weight_out"] = weight_in("mxfp4", (2, 3, 24, 40))

    def layer(weights):
        return BLOCK(**arrays | weights, precision="highest", implementation=implementation)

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
@pytest.mark.host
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


@pytest.mark.host
def test_experts_inside_shard_map():
    arrays = gemm_trial.experts(4, 40, 24, 4, 2, F32, "packed")
    arrays, mesh = quantized(arrays, weight_in="ordered", weight_out="fp8"), make_mesh(EXPLICIT)
    specs = {name: P("model") if "weight_" in name else P() for name in arrays}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=P())
    def run(own):
        return BLOCK(**own, axis_name="model")

    out = jax.jit(run)(placed(mesh, arrays, "model", None))
    assert_same(out, F32(exact(gemm_oracle.moe_mlp, arrays, out, **SWIGLU)[0]), F32)


@pytest.mark.parametrize(
    ("rows", "calls"), [(256, ["gemm_quantized"]), (257, ["dequantize", "gemm"])]
)
def test_few_rows_need_no_copy(rows, calls, extension):
    arrays = quantized(gemm_trial.ragged([1, rows - 1], 8, 8, BF16), rhs="int4")
    assert custom_calls(lower(lambda x: jk.ragged_dot(**x), arrays)) == [
        f"jaxkern_{x}" for x in calls
    ]


@pytest.mark.host
def test_each_device_reads_its_own_experts_in_place(extension):
    arrays = gemm_trial.experts(4, 40, 128, 4, 2, BF16, "packed")
    arrays = quantized(arrays, weight_in="ordered", weight_out="mxfp4")
    split = placed(make_mesh(EXPLICIT), arrays, "data", "model")
    calls = [
        f"jaxkern_{x}" for x in ("moe_sort", "gemm_quantized", "gemm_quantized", "moe_combine")
    ]
    assert custom_calls(lower(lambda x: BLOCK(**x), split)) == calls
    assert "jaxkern_dequantize" in custom_calls(lower(functools.partial(both_passes, BLOCK), split))


def test_one_matrix_is_no_stack():
    with pytest.raises(ValueError, match=r"\[G, K, N\], but got \(2, 40\) and \(40, 8\)"):
        jk.ragged_dot(np.ones((2, 40), F32), weight_in("int4", (40, 8)), np.array([2]))
