"""`bias_activation` and `gated_activation` against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import pointwise_oracle
import pointwise_trial as trial
import row_trial
from pointwise_trial import ACTIVATIONS, BF16, F16, F32, FLOATS, GATES

SELF_GATED = ("gelu", "gelu_tanh", "silu", "quick_gelu")
SMOOTH = (*SELF_GATED, "sigmoid")
LARGE = (100, 1024, 1e4, 1e20, 3e38, np.inf)
also_in_xla = pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_activation(dtype, implementation):
    kinds = {trial.bias_activation: ACTIVATIONS, trial.gated: GATES, trial.packed: GATES}
    cases = [kind((3, 5, 72), dtype, name) for kind, names in kinds.items() for name in names]
    trial.check(cases, implementation)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F32, marks=pytest.mark.gpu)])
def test_widths(dtype, implementation):
    # Each remainder of a vector's length, both sides of a strip's, and those of DeepSpeed's tests.
    shapes = [(301, 1), (67, 2), (131, 5), (35, 12), (37, 255), (9, 257), (19, 1027)]
    shapes += [(3, 384), (9, 512), (17, 1232), (2, 4096), (3, 14432)]
    kinds = (trial.bias_activation, trial.packed)
    trial.check([kind(shape, dtype, "silu") for kind in kinds for shape in shapes], implementation)


def test_options_and_mixed_dtypes(implementation):
    cases = [
        trial.bias_activation((7, 33), BF16, bias=None),
        trial.bias_activation((), F32, bias=None),
        trial.bias_activation((77,), F16, bias=BF16),
        trial.bias_activation((9, 72), F32, bias=F16),
        trial.bias_activation((9, 72), BF16, bias=BF16),
        trial.bias_activation((9, 72), BF16, frozen=("bias",)),
        trial.bias_activation((9, 72), BF16, frozen=("x",)),
        trial.gated((7, 33), BF16, up=F32),
        trial.gated((7, 33), F32, up=F16),
        trial.gated((7, 33), F16, up=BF16),
        trial.packed((9, 40), BF16, bias=None),
        trial.packed((9, 41), F16, bias=None, gate_first=True),
        trial.packed((9, 40), F16, bias=F16, gate_first=True),
        trial.packed((9, 41), BF16, "clamped_swiglu", gate_first=True),
        trial.packed((40,), BF16, frozen=("bias",)),
    ]
    trial.check(cases, implementation)


def test_each_mapped_entry_has_its_own_bias_and_gradient(implementation):
    kinds, shapes = (trial.bias_activation, trial.packed), [(70,), (3, 33), (41, 24)]
    cases = [trial.mapped(kind(shape, BF16), 5) for kind in kinds for shape in shapes]
    trial.check(cases, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [
        (trial.bias_activation, (70_001, 97), BF16),
        (trial.bias_activation, (2_200_003, 3), F32),
        (trial.bias_activation, (1571, 4099), F16),
        (trial.gated, (1103, 4099), BF16),
        (trial.packed, (6007, 1232), BF16),
        (trial.packed, (6007, 1231), BF16),
    ],
)
def test_threads_that_take_several_lines(kind, shape, dtype, implementation):
    cases = [kind(shape, dtype, "silu")]
    (first,), (again,) = trial.check(cases, implementation), row_trial.run(cases, implementation)
    for name in first:
        assert first[name].tobytes() == again[name].tobytes(), name


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1000, 4099])
def test_bias_gradient_counts_each_row_once(width, implementation):
    # The longest walks. Small integers add exactly, in any order.
    rows = 36_000_000 // width
    out_grad = np.random.default_rng(0).integers(-3, 4, (rows, width), np.int8)

    @jax.jit
    def bias_grad(out_grad):
        def call(bias):
            return jk.bias_activation(x, bias, activation="relu", implementation=implementation)

        x = jnp.ones(out_grad.shape, BF16)
        return jax.vjp(call, jnp.zeros(width))[1](out_grad.astype(BF16))[0]

    np.testing.assert_array_equal(bias_grad(out_grad), out_grad.sum(0))


def value_and_slope(x, activation, implementation):
    def call(x):
        return jk.bias_activation(x, activation=activation, implementation=implementation)

    out, vjp = jax.vjp(call, x)
    return np.asarray(out, float), np.asarray(vjp(jnp.ones_like(out))[0], float)


@also_in_xla
@pytest.mark.parametrize("activation", ["relu", *SELF_GATED])
def test_extreme_values_give_x_or_zero(activation, reference, implementation):
    sizes = [*LARGE] + [11] * (activation not in ("silu", "quick_gelu"))
    x = np.array([*sizes, *np.negative(sizes), np.nan], F32)
    out, slope = value_and_slope(x, activation, "xla" if reference else implementation)
    np.testing.assert_allclose(out, np.maximum(x, 0), rtol=1e-7, atol=1e-20)
    np.testing.assert_allclose(slope[:-1], x[:-1] > 0, rtol=1e-7, atol=1e-20)
    np.testing.assert_equal(slope[-1], 0 if activation == "relu" else np.nan)


@also_in_xla
def test_sigmoid_saturates_and_passes_a_nan_on(reference, implementation):
    x = np.array([*LARGE, *np.negative(LARGE), np.nan], F32)
    out, slope = value_and_slope(x, "sigmoid", "xla" if reference else implementation)
    np.testing.assert_allclose(out, np.heaviside(x, 0.5), rtol=1e-7, atol=1e-20)
    np.testing.assert_allclose(slope, np.where(np.isnan(x), np.nan, 0), atol=1e-20)


@also_in_xla
def test_relu2_overflows_only_upwards_and_passes_a_nan_on(reference, implementation):
    x = np.array([*LARGE, *np.negative(LARGE), 0.0, -0.0, np.nan], F32)
    out, slope = value_and_slope(x, "relu2", "xla" if reference else implementation)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, np.maximum(x, 0) ** 2)
        np.testing.assert_array_equal(slope, np.maximum(x, 0) * 2)


def clamped_swiglu(gate, up, implementation):
    """The value, and its slopes in both arguments."""

    def call(gate, up):
        options = {"activation": "clamped_swiglu", "implementation": implementation}
        out, vjp = jax.vjp(functools.partial(jk.gated_activation, **options), gate, up)
        return out, *vjp(jnp.ones_like(out))

    return [np.asarray(x, float) for x in jax.jit(call)(gate, up)]


@also_in_xla
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_value_at_a_limit_keeps_its_whole_gradient(dtype, reference, implementation):
    # The neighbours of 7 in this dtype. jnp.clip would halve the gradient at the limit.
    near = 7 + 4 * float(jnp.finfo(dtype).eps) * np.array([-1, 0, 1])
    gate, up = (x.astype(dtype) for x in np.meshgrid([1, *near], [2, *near, *-near]))
    actual = clamped_swiglu(gate, up, "xla" if reference else implementation)
    exact = pointwise_oracle.gated_activation(gate, 1, "clamped_swiglu", up)
    for result, name in zip(actual, ("out", "gate_grad", "up_grad"), strict=True):
        # In float32, the reference's 1 - sigmoid cancels, and 1.702 * 7 multiplies that error.
        rtol = float(jnp.finfo(dtype).eps) + 2 * 1.702 * 7 * np.finfo(F32).eps
        np.testing.assert_allclose(result, exact[name].value, rtol=rtol, err_msg=name)
    np.testing.assert_array_equal(actual[1] == 0, gate > 7)
    np.testing.assert_array_equal(actual[2] == 0, abs(up) > 7)


@also_in_xla
def test_the_clamps_stop_an_infinity_but_no_nan(reference, implementation):
    implementation = "xla" if reference else implementation
    extremes = [2, *LARGE, *np.negative(LARGE)]
    gate, up = np.float32(np.meshgrid(extremes, extremes))
    exact = pointwise_oracle.gated_activation(np.maximum(gate, -1e4), 1, "clamped_swiglu", up)
    actual = clamped_swiglu(gate, up, implementation)
    for result, name in zip(actual, ("out", "gate_grad", "up_grad"), strict=True):
        np.testing.assert_allclose(result, exact[name].value, rtol=1e-6, atol=1e-20, err_msg=name)

    gate, up = np.float32([[np.nan, np.nan, 2, np.inf], [2, np.inf, np.nan, np.nan]])
    out, by_gate, by_up = clamped_swiglu(gate, up, implementation)
    assert np.isnan(out).all()
    np.testing.assert_array_equal(by_gate, [np.nan, np.nan, np.nan, 0])
    np.testing.assert_array_equal(by_up[:2], [np.nan, 0])


@pytest.mark.parametrize("activation", SMOOTH)
def test_negative_tail_keeps_its_relative_accuracy(activation, implementation):
    x = np.linspace(-8, 8, 4097, dtype=F32)
    value, slope, terms = pointwise_oracle.activate(activation, x.astype(float))
    actual_value, actual_slope = value_and_slope(x, activation, implementation)
    # An exponential amplifies the rounding of its argument, which is the log of `terms`.
    allowed = 4 * np.finfo(F32).eps * (1 + abs(np.log(terms)))
    np.testing.assert_array_less(abs(actual_value - value), allowed * abs(value) + 1e-38)
    # The sigmoid's slope has a tail on either side.
    tail = (x < 0) | (activation == "sigmoid")
    np.testing.assert_array_less(abs(actual_slope - slope)[tail], (allowed * terms)[tail])


def test_agrees_with_jax_nn(implementation):
    x = np.linspace(-4, 4, 33, dtype=F32)
    peers = (lambda x: x, jax.nn.relu, lambda x: jax.nn.gelu(x, False), jax.nn.gelu, jax.nn.silu)
    peers += (
        jax.nn.sigmoid,
        lambda x: x * jax.nn.sigmoid(1.702 * x),
        lambda x: jax.nn.relu(x) ** 2,
    )
    for name, peer in zip(ACTIVATIONS, peers, strict=True):
        expected = jax.jit(jax.vmap(jax.value_and_grad(peer)))(x)
        np.testing.assert_allclose(value_and_slope(x, name, implementation), expected, atol=1e-5)


def test_the_gate_is_the_second_half_unless_it_is_first(implementation):
    x, options = np.float32([2, 3, -1, 5]), {"activation": "relu", "implementation": implementation}
    np.testing.assert_array_equal(jk.gated_activation(x, **options), [0, 15])
    np.testing.assert_array_equal(jk.gated_activation(x, gate_first=True, **options), [-2, 15])


def test_empty_arrays(implementation):
    kinds = (trial.bias_activation, trial.gated, trial.packed)
    trial.check([kind(shape, BF16) for kind in kinds for shape in [(0, 4), (3, 0)]], implementation)


@pytest.mark.host
def test_float64_runs_the_reference():
    kinds = (trial.bias_activation, trial.packed)
    cases = [kind((9, 20), np.float64, name) for kind in kinds for name in SMOOTH]
    trial.check([*cases, trial.packed((9, 20), np.float64, "clamped_swiglu")], None)
