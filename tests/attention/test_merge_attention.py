"""`merge_attention` and its gradients."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from lowering import custom_calls, lower, parse
from rounding import EXACT_ROUNDING, Exact, assert_accurate, assert_same

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
ARGUMENTS = ("out_a", "residual_a", "out_b", "residual_b")
FORWARD, BACKWARD = "jaxkern_merge_attention_forward", "jaxkern_merge_attention_backward"


def inputs(E=8, dtype=F32, rows=(2, 23, 3)):
    """The arguments and both cotangents."""
    rng = np.random.default_rng(0)
    outs = {f"out_{x}": rng.normal(size=(*rows, E)).astype(dtype) for x in ("a", "b", "grad")}
    return outs | {f"residual_{x}": rng.normal(0, 3, rows).astype(F32) for x in ("a", "b", "grad")}


def both_passes(arrays, implementation=None):
    """Both results, and each argument's gradient under its name."""
    merge = functools.partial(jk.merge_attention, implementation=implementation)
    (out, residual), vjp = jax.vjp(merge, *(arrays[name] for name in ARGUMENTS))
    grads = vjp((arrays["out_grad"], arrays["residual_grad"]))
    return {"out": out, "residual": residual} | dict(zip(ARGUMENTS, grads, strict=True))


run = jax.jit(both_passes, static_argnums=1)
run_reference = jax.jit(lambda x: both_passes(x, "xla"), compiler_options=EXACT_ROUNDING)


def oracle(arrays):
    """The same in float64 NumPy, as a softmax over the two sides."""
    x = {name: np.asarray(array, float) for name, array in arrays.items()}
    logits = np.stack([x["residual_a"], x["residual_b"]])
    seen = logits > -np.inf
    outs = np.where(seen[..., None], [x["out_a"], x["out_b"]], 0)
    residual = np.logaddexp(*logits)
    weights = np.exp(logits - np.where(seen.any(0), residual, 0))
    out, out_terms = ((weights[..., None] * y).sum(0) for y in (outs, abs(outs)))

    # An exponential turns the rounding of its argument into a relative error.
    condition = np.sqrt(outs.shape[-1]) + np.ptp(logits[:, seen.all(0)], axis=0).max(initial=1)
    exact = {"out": (out, out_terms), "residual": (residual, np.ones_like(residual))}
    for i, side in enumerate("ab"):
        grad = np.where(seen[i, ..., None], x["out_grad"], 0)
        own = np.where(seen[i], x["residual_grad"], 0)
        exact[f"out_{side}"] = weights[i, ..., None] * grad, np.zeros_like(grad)
        exact[f"residual_{side}"] = (
            weights[i] * (own + (grad * (outs[i] - out)).sum(-1)),
            weights[i] * (abs(own) + np.linalg.norm(grad * (abs(outs[i]) + out_terms), axis=-1)),
        )
    return {name: Exact(*pair, condition) for name, pair in exact.items()}


def assert_results(arrays, actual):
    with jax.default_device(jax.devices("cpu")[0]):
        reference = run_reference(arrays)
    for name, exact in oracle(arrays).items():
        assert_accurate(name, actual[name], reference[name], exact, reference[name].dtype)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("E", [5, 64])
def test_matches_the_oracle(dtype, E, implementation):
    arrays = inputs(E, dtype)
    assert_results(arrays, run(arrays, implementation))


# Each vector length, teams of one lane to a warp, and rows that their teams do not divide.
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("E", [1, 2, 4, 8, 12, 31, 33, 66, 72, 128, 248, 256, 264, 1031])
def test_widths(dtype, E, implementation):
    arrays = inputs(E, dtype, rows=(91, 3))
    assert_results(arrays, run(arrays, implementation))


@pytest.mark.gpu
def test_more_than_65535_blocks(implementation):
    arrays = inputs(33, BF16, rows=(175_000, 3))
    actual = jax.device_get(run(arrays, implementation))
    assert_results(*jax.tree.map(lambda x: x[-99:], (arrays, actual)))


@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
@pytest.mark.parametrize("E", [5, 64])
def test_an_empty_side_adds_nothing(reference, E, implementation):
    arrays = inputs(E, BF16)
    for side, queries, filler in (("a", slice(0, 8), np.nan), ("b", slice(4, 12), np.inf)):
        arrays[f"residual_{side}"][:, queries] = -np.inf
        arrays[f"out_{side}"][:, queries] = filler
    # As a function of the residual `-inf` would hand back.
    arrays["residual_grad"][:, 4:8] = np.nan
    actual = jax.device_get(run(arrays, "xla" if reference else implementation))
    assert_results(arrays, actual)
    for name in ("out", "residual"):
        np.testing.assert_array_equal(actual[name][:, :4], arrays[f"{name}_b"][:, :4])
        np.testing.assert_array_equal(actual[name][:, 8:12], arrays[f"{name}_a"][:, 8:12])
        assert not actual[f"{name}_a"][:, :8].any()
        assert not actual[f"{name}_b"][:, 4:12].any()
    assert not actual["out"][:, 4:8].any()
    assert np.isneginf(actual["residual"][:, 4:8]).all()


def test_extreme_residuals(implementation):
    residual_a = np.array([[1e30, -1e30, 1e4, np.nan]], F32)
    residual_b = np.array([[1e30, -1e30, -1e4, -np.inf]], F32)
    out, residual = jk.merge_attention(
        ones(1, 4, 1), residual_a, 3 * ones(1, 4, 1), residual_b, implementation=implementation
    )
    np.testing.assert_array_equal(out.ravel(), [2, 2, 1, np.nan])
    np.testing.assert_array_equal(residual, residual_a)


def test_halves_of_the_keys_give_attention_over_all(implementation):
    rng = np.random.default_rng(0)
    arguments = [rng.normal(size=(2, 12, 3, 16)).astype(F32) for _ in range(3)]
    attend = functools.partial(
        jk.dot_product_attention,
        is_causal=True,
        return_residual=True,
        precision="highest",
        implementation=implementation,
    )

    def merged(query, key, value):
        # The first five queries see none of the later keys.
        early = attend(query, key[:, :5], value[:, :5])
        late = attend(query, key[:, 5:], value[:, 5:], query_offset=-5)
        return jk.merge_attention(*early, *late, implementation=implementation)

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function, arguments):
        results, vjp = jax.vjp(function, *arguments)
        return results, vjp(jax.tree.map(jnp.cos, results))

    assert_same(with_gradients(merged, arguments), with_gradients(attend, arguments), F32)


def test_gradient_of_the_output_alone(implementation):
    arrays = inputs()
    arrays["residual_grad"][:] = 0

    def loss(arguments):
        out, _ = jk.merge_attention(**arguments, implementation=implementation)
        return (out * arrays["out_grad"]).sum()

    grads = jax.jit(jax.grad(loss))({name: arrays[name] for name in ARGUMENTS})
    assert_results(arrays, run(arrays, implementation) | grads)


def test_narrow_residuals_are_widened(implementation):
    arrays = inputs(dtype=BF16)
    narrow = arrays["residual_a"].astype(BF16)
    actual = run(arrays | {"residual_a": narrow}, implementation)
    expected = run(arrays | {"residual_a": narrow.astype(F32)}, implementation)
    assert_same(actual, expected | {"residual_a": expected["residual_a"].astype(BF16)}, F32)


@pytest.mark.parametrize(("rows", "E"), [((0, 3), 8), ((5, 3), 0)])
def test_empty_axes(rows, E, implementation):
    arrays = inputs(E, rows=rows)
    assert_results(arrays, run(arrays, implementation))


@pytest.mark.host
def test_two_custom_calls_and_nothing_else(extension):
    text = lower(jax.vmap(both_passes), inputs(5, BF16))
    assert re.findall(r"stablehlo\.\w+", text) == ["stablehlo.custom_call"] * 2
    merged = {"out": "2x23x3x5xbf16", "residual": "2x23x3xf32"}
    sides = {f"{name}_{side}": x for side in "ab" for name, x in merged.items()}
    assert parse(text, FORWARD) == ({}, sides, merged)
    cotangents, grads = ({f"{name}_grad": x for name, x in y.items()} for y in (merged, sides))
    assert parse(text, BACKWARD) == ({}, sides | cotangents, grads)


@pytest.mark.host
def test_float64_runs_the_reference_with_a_warning(extension):
    with jax.enable_x64():
        arrays = jax.tree.map(lambda x: x.astype(np.float64), inputs())
        with pytest.warns(jk.FallbackWarning, match="merge_attention.*float64") as caught:
            text = lower(both_passes, arrays)
        assert (custom_calls(text), len(caught)) == ([], 1)
        assert_results(arrays, run(arrays, None))


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"out_a": ones(3, 8)}, ValueError, r"out_a must have the axes.*\(3, 8\)"),
        ({"out_b": ones(4, 3, 1)}, ValueError, r"out_b must have the shape \(4, 3, 8\)"),
        ({"out_b": ones(4, 3, 8, dtype=F16)}, TypeError, "dtype of out_a, float32.*float16"),
        ({"residual_a": ones(3, 4)}, ValueError, r"residual_a must have the shape \(4, 3\)"),
        ({"residual_b": ones(4, 1)}, ValueError, r"residual_b must have the shape \(4, 3\)"),
        ({"residual_b": ones(4, 3, dtype=int)}, TypeError, "residual_b must be bfloat16"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    valid = {name: inputs(rows=(4, 3))[name] for name in ARGUMENTS}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jk.merge_attention(**valid | changes))
