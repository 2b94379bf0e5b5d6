"""`moe_mlp` on one device, against float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gemm_oracle
import gemm_trial
from gemm_oracle import GATES
from gemm_trial import BF16, F16, F32, both_passes, check_moe, cotangent, error, experts, moe_mlp
from kernel_paths import for_kernels
from random_seeds import each_seed
from rounding import EXACT_ROUNDING, assert_same

on_both_paths = pytest.mark.usefixtures("kernel_path")
SWIGLU = {"activation": "silu", "gated": True}


@on_both_paths
@pytest.mark.parametrize(
    ("sizes", "dtype", "form", "options"),
    [
        ((70, 40, 24, 5, 2), BF16, "pair", {}),
        ((33, 13, 21, 3, 3), F16, "packed", {"activation": "gelu"}),
        ((40, 24, 136, 4, 1), F32, "ungated", {"activation": "relu2"}),
        *for_kernels(
            ((1500, 1160, 392, 12, 4), BF16, "packed", {"gate_first": True}),
            ((3000, 136, 264, 2, 2), F16, "pair", {}),
            ((700, 200, 520, 6, 5), BF16, "ungated", {"activation": "gelu_tanh"}),
            ((300, 72, 200, 7, 2), F32, "pair", {}),
            ((1, 256, 128, 64, 8), BF16, "pair", {}),
            ((9000, 16, 16, 300, 8), BF16, "packed", {}),  # The sort's largest chunks.
            ((100, 8, 8, 2100, 2), BF16, "pair", {}),  # More experts than the sort's kernel takes.
        ),
    ],
)
def test_values_and_gradients(sizes, dtype, form, options, implementation):
    check_moe(experts(*sizes, dtype, form, bias=True), implementation, **options)


@pytest.mark.gpu
def test_float32_multiplies_in_tf32_by_default(implementation):
    check_moe(experts(300, 72, 200, 7, 2, F32), implementation, precision=None)


@on_both_paths
@each_seed(9, without_gpu=1)
def test_random_cases(seed, implementation):
    rng = np.random.default_rng(seed)
    T, D, W, N = (int(x) for x in rng.integers(8, [500, 300, 300, 300]))
    activation = GATES[seed % len(GATES)]
    form = rng.choice(["pair", "packed", "ungated"][: 3 - (activation == "clamped_swiglu")])
    sizes = T, D, W, int(rng.integers(1, 20)), int(rng.integers(1, 7))
    dtype, bias = (BF16, F16, F32)[rng.integers(3)], bool(rng.integers(2))
    arrays = experts(*sizes, dtype, form, bias, N, seed=seed)
    arrays["experts"][rng.random(arrays["experts"].shape) < 0.1] = -1
    check_moe(arrays, implementation, activation=activation)


@on_both_paths
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.host)])
def test_a_loss_scale_overflows_float16_no_sooner_than_in_plain_jax(fp8, implementation):
    """The hidden gradient reaches about 2**18 before the routing weight, and 2**12 after it."""
    arrays = experts(12, 16, 24, 3, 2, F16, bias=True, N=64, gain=0.125)
    arrays["x"], arrays["weight_out"] = arrays["x"].clip(-1, 1), 32 * arrays["weight_out"]
    arrays["weights"][:], arrays["weights"][5] = 1 / 64, 0
    options = SWIGLU | {"fp8": fp8, "implementation": implementation}
    (_, small), (_, large) = (
        both_passes(moe_mlp, arrays, np.full((12, 64), size, F16), **options)
        for size in (16, 2**14)
    )
    for name, grad in large.items():
        assert error(grad, 1024 * np.float64(small[name])) < 2**-10, name


@on_both_paths
def test_one_expert_takes_all(implementation):
    arrays = experts(150, 16, 16, 64, 2, F32)
    arrays["experts"][:] = 63
    out, grads = check_moe(arrays, implementation)
    own = {
        name: x if name == "x" else x[63]
        for name, x in arrays.items()
        if "_" in name or name == "x"
    }
    alone = gemm_trial.mlp(**own, **SWIGLU, precision="highest")
    assert_same(out, np.asarray(alone * arrays["weights"].sum(1, keepdims=True)), F32)
    assert not grads["weight_out"][:63].any()


@on_both_paths
@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
def test_what_no_token_chooses_may_hold_anything(reference, implementation):
    clean = experts(40, 16, 24, 4, 2, BF16, bias=True)
    clean["experts"][clean["experts"] == 2] = clean["experts"][7] = clean["experts"][9, 1] = -1
    arrays, out_grad = jax.tree.map(np.copy, clean), cotangent(clean["x"])
    options = SWIGLU | {"implementation": "xla" if reference else implementation}
    expected = both_passes(moe_mlp, clean, out_grad, **options)

    arrays["x"][7] = out_grad[7] = arrays["weights"][clean["experts"] == -1] = np.nan
    for name in (x for x in arrays if "_" in x):
        arrays[name][2] = np.nan
    out, grads = both_passes(moe_mlp, arrays, out_grad, **options)
    assert_same((out, grads), expected, BF16)
    assert not out[7].any()


@on_both_paths
def test_an_expert_that_does_not_exist_spoils_its_token_alone(implementation):
    arrays = experts(20, 16, 16, 4, 2, BF16)
    arrays["experts"] = arrays["experts"].astype(np.int64)
    run = functools.partial(moe_mlp, **SWIGLU, implementation=implementation)
    expected, bad = np.array(run(**arrays)), [1, 4, 9, 11, 19]
    arrays["experts"][bad, 1] = 4, -2, 2**31 - 1, -(2**31), 2**32 + 1
    expected[bad] = np.nan
    np.testing.assert_array_equal(np.asarray(run(**arrays), float), expected.astype(float))


@pytest.mark.gpu
@on_both_paths
def test_a_token_has_the_same_bits_in_any_place(implementation):
    arrays = experts(600, 136, 72, 5, 3, BF16)
    order = np.random.default_rng(0).permutation(600)
    moved = arrays | {name: arrays[name][order] for name in ("x", "experts", "weights")}
    run = jax.jit(lambda x: moe_mlp(**x, **SWIGLU, implementation=implementation))
    np.testing.assert_array_equal(run(moved), np.asarray(run(arrays))[order])


@on_both_paths
def test_no_less_accurate_than_plain_jax(implementation):
    arrays = experts(256, 128, 128, 4, 2, BF16)

    def plain(x, experts, weights, weight_in, weight_up, weight_out):
        gate, up = (jnp.einsum("td,edw->etw", x, w).astype(F32) for w in (weight_in, weight_up))
        rows = jnp.einsum("etw,ewn->etn", (jax.nn.silu(gate) * up).astype(BF16), weight_out)
        chosen = rows.astype(F32)[experts, jnp.arange(len(x))[:, None]]
        return (weights[..., None] * chosen).sum(1).astype(BF16)

    def errors(function, **compiler_options):
        def run(floats):
            out, pull_back = jax.vjp(lambda x: function(**arrays | x), floats)
            return pull_back(cotangent(out))[0] | {"out": out}

        floats = {name: x for name, x in arrays.items() if name != "experts"}
        results = jax.jit(run, compiler_options=compiler_options)(floats)
        return {name: error(x, (grads | {"out": out})[name]) for name, x in results.items()}

    out, grads = gemm_oracle.moe_mlp(arrays, cotangent(arrays["x"]), **SWIGLU, rounds=False)
    ours = errors(functools.partial(moe_mlp, **SWIGLU, implementation=implementation))
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = errors(plain, **EXACT_ROUNDING)
    assert {name: x for name, x in ours.items() if x > 1.1 * theirs[name]} == {}


@pytest.mark.host
def test_the_backward_pass_keeps_no_gathered_tokens_or_outputs():
    arrays = experts(1000, 40, 24, 5, 3, BF16, "packed")
    assert gemm_trial.kept_for_backward(moe_mlp, arrays, **SWIGLU) == [5, 1000 * 3 * 48]


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_tokens_on_any_axes_or_mapped(leading, implementation):
    flat = experts(int(np.prod(leading)), 16, 16, 3, 2, F32)
    names = ("x", "experts", "weights")
    arrays = flat | {x: flat[x].reshape(*leading, -1) for x in names}
    block = functools.partial(moe_mlp, **SWIGLU, precision="highest", implementation=implementation)

    def mapped(**arrays):
        def each(*own):
            return block(**arrays | dict(zip(names, own, strict=True)))

        return jax.vmap(jax.vmap(each))(*(arrays[x] for x in names))

    out, grads = both_passes(block, flat)
    expected = out.reshape(*leading, -1), {k: x.reshape(arrays[k].shape) for k, x in grads.items()}
    for function in (block, mapped) if leading else (block,):
        assert_same(both_passes(function, arrays), expected, F32)


@pytest.mark.host
def test_entries_of_a_vmap_share_one_gradient_of_the_experts():
    arrays = experts(37, 16, 24, 5, 2, F32)

    def loss(weight_out):
        def each(x, experts, weights):
            own = {"x": x, "experts": experts, "weights": weights, "weight_out": weight_out}
            return moe_mlp(**arrays | own, **SWIGLU)

        return jax.vmap(each)(arrays["x"], arrays["experts"], arrays["weights"]).sum()

    assert "37x5x24x16" not in jax.jit(jax.grad(loss)).lower(arrays["weight_out"]).as_text()


@pytest.mark.host
@pytest.mark.parametrize(
    "sizes", [(0, 8, 8, 2, 2), (4, 0, 8, 2, 2), (4, 8, 0, 2, 2), (4, 8, 8, 2, 0)]
)
def test_empty_arrays(sizes):
    check_moe(experts(*sizes, F32, bias=True), None)


@pytest.mark.host
def test_exports_with_a_symbolic_number_of_tokens():
    arrays, (tokens,) = experts(5, 8, 16, 3, 2, F32, bias=True), jax.export.symbolic_shape("t")
    shapes = {
        name: jax.ShapeDtypeStruct((tokens, arrays[name].shape[1]), arrays[name].dtype)
        for name in ("x", "experts", "weights")
    }

    @jax.jit
    def run(arrays):
        floats = {name: x for name, x in arrays.items() if name != "experts"}
        out, pull_back = jax.vjp(lambda x: moe_mlp(**arrays | x, **SWIGLU), floats)
        return out, pull_back(out)

    assert_same(jax.export.export(run)(arrays | shapes).call(arrays), run(arrays), F32)


ARRAYS = experts(4, 8, 16, 3, 2, F32, bias=True)


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"experts": ARRAYS["weights"]}, TypeError, "experts must hold integers"),
        ({"experts": ARRAYS["experts"][:, 0]}, ValueError, "experts[..., None]"),
        ({"weights": ARRAYS["weights"][:, :1]}, ValueError, "weights must have the shape (4, 2)"),
        ({"x": ARRAYS["x"][:, :4]}, ValueError, "weight_in must be [E, K, N]"),
        ({"weight_up": ARRAYS["weight_up"][:2]}, ValueError, "must have one shape"),
        ({"weight_out": ARRAYS["weight_out"][:2]}, ValueError, "weight_out must be [E, W, N]"),
        ({"bias_up": None}, ValueError, "bias_in must be a pair"),
        ({"bias_out": ARRAYS["bias_out"][0]}, ValueError, "bias_out must have the shape (3, 8)"),
        ({"gated": False}, ValueError, "only in a gated MLP"),
        ({"gated": False, "activation": "clamped_swiglu"}, ValueError, "needs a gate"),
        ({"axis_name": "experts"}, ValueError, "an enclosing shard_map"),
    ],
)
def test_bad_arguments(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        moe_mlp(**ARRAYS | SWIGLU | changes)
