"""The rules that every operation keeps under JAX's transformations."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxkern as jk
from registry.contract_row import both_passes, plain
from registry.marks import every_row, every_row_few_on_gpu, rows_with_float64
from rounding import ENOUGH_ELEMENTS, EXACT_ROUNDING, assert_as_accurate, assert_same


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def loss_of(function):
    def loss(*arguments):
        widened = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in function(*arguments))
        return sum(jnp.sin(x).sum() for x in widened)

    return loss


def check_second_derivative(row, implementation, differentiate):
    """Roundings compound here, so the judge is the same derivative in float64."""
    # Enough draws that even a scalar's error is no matter of luck.
    count = 4 * ENOUGH_ELEMENTS
    if implementation is None:
        # On the CPU these take seconds, and large arguments give as many elements in fewer.
        count = max(count // min(map(math.prod, row.shapes)), 16)
    draws = [row.arguments(seed) for seed in range(count)]

    def run(implementation, draws, **compiler_options):
        function = differentiate(loss_of(row.bound(implementation)))
        program = jax.jit(function, compiler_options=compiler_options)
        return stack(jax.device_get([program(*arguments) for arguments in draws]))

    with jax.default_device(jax.devices("cpu")[0]):
        reference = run("xla", draws, **EXACT_ROUNDING)
        with jax.enable_x64():
            exact = run(
                "xla", jax.tree.map(lambda x: x.astype(np.float64), draws), **EXACT_ROUNDING
            )
    assert_as_accurate(run(implementation, draws), reference, exact)


@every_row
def test_agrees_with_differentiating_the_reference(row, implementation):
    arguments = row.arguments()
    results, grads = plain(row, implementation)(*arguments)
    assert results[0].dtype == (row.result_dtype or row.dtype)
    for argument, grad in zip(arguments, grads, strict=True):
        assert (grad.shape, grad.dtype) == (argument.shape, argument.dtype)
        assert np.any(grad)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(plain(row, "xla")(*arguments))
    assert_same((results, grads), expected, row.dtype)


@every_row_few_on_gpu
def test_eager_on_numpy_arrays(row, implementation):
    arguments = row.arguments()
    actual = both_passes(row.bound(implementation))(*arguments)
    assert_same(actual, plain(row, implementation)(*arguments), row.dtype)


@every_row_few_on_gpu
def test_with_jit_disabled(row, implementation):
    arguments = row.arguments()
    with jax.disable_jit():
        actual = row.bound(implementation)(*arguments)
    assert_same(actual, plain(row, implementation)(*arguments)[0], row.dtype)


@every_row
def test_gradient_of_one_argument_alone(row, implementation):
    arguments, function = row.arguments(), row.bound(implementation)
    _, grads = plain(row, implementation)(*arguments)
    first = jax.jit(both_passes(lambda x: function(x, *arguments[1:])))(arguments[0])
    last = jax.jit(both_passes(lambda x: function(*arguments[:-1], x)))(arguments[-1])
    assert_same(first[1] + last[1], (grads[0], grads[-1]), row.dtype)

    # What JAX has cached by now must not leak into a later call that needs every gradient.
    stacked = [x[None] for x in arguments]
    _, again = jax.jit(both_passes(jax.vmap(function)))(*stacked)
    assert_same(tuple(x[0] for x in again), grads, row.dtype)


@every_row
def test_vmap_over_subsets_of_the_arguments(row, implementation):
    entries = [row.arguments(seed) for seed in range(3)]
    count = len(row.shapes)
    # Every subset of the first three, and the other arguments together.
    subsets = [set(x) for n in (1, 2, 3) for x in itertools.combinations(range(min(count, 3)), n)]
    functions, given, expected = [], [], []
    for mapped in filter(None, [*subsets, set(range(3, count))]):
        calls = [[(x if i in mapped else entries[0])[i] for i in range(count)] for x in entries]
        axes = [-1 if i in mapped else None for i in range(count)]
        arguments = [
            column[0] if axis is None else np.stack(column, axis)
            for column, axis in zip(zip(*calls, strict=True), axes, strict=True)
        ]
        functions.append(jax.vmap(both_passes(row.bound(implementation)), axes))
        given.append(arguments)
        expected.append(stack([plain(row, implementation)(*x) for x in calls]))
    # One program compiles faster than several.
    actual = jax.jit(lambda given: [f(*x) for f, x in zip(functions, given, strict=True)])(given)
    assert_same(actual, expected, row.dtype)


@every_row_few_on_gpu
def test_vmap_over_the_cotangent_alone(row, implementation):
    results, vjp = jax.vjp(row.bound(implementation), *row.arguments())
    rng = np.random.default_rng(1)
    cotangents = [
        tuple(rng.normal(size=x.shape).astype(x.dtype) for x in results) for _ in range(3)
    ]
    expected = stack([vjp(x) for x in cotangents])
    assert_same(jax.vmap(vjp)(stack(cotangents)), expected, row.dtype)


@every_row
def test_gradient_through_nested_vmaps_sums_shared_arguments(row, implementation):
    rest = row.arguments()[1:]
    firsts = [row.arguments(seed)[0] for seed in range(4)]
    axes = (0, *(None for _ in rest))
    nested = jax.vmap(jax.vmap(row.bound(implementation), axes), axes)
    _, grads = jax.jit(both_passes(nested))(np.reshape(firsts, (2, 2, *firsts[0].shape)), *rest)
    each = stack([plain(row, implementation)(first, *rest)[1][1:] for first in firsts])
    expected = tuple(x.astype(np.float32).sum(0).astype(x.dtype) for x in each)
    assert_same(grads[1:], expected, row.dtype)


@every_row_few_on_gpu
def test_vmap_over_nothing(row, implementation):
    arguments = row.arguments()
    empty = [np.zeros((0, *x.shape), x.dtype) for x in arguments]
    actual = jax.jit(jax.vmap(both_passes(row.bound(implementation))))(*empty)
    expected = jax.eval_shape(plain(row, implementation), *arguments)
    assert jax.tree.map(np.shape, actual) == jax.tree.map(lambda x: (0, *x.shape), expected)


@every_row_few_on_gpu
def test_checkpoint_inside_scan(row, implementation):
    entries = [row.arguments(seed) for seed in range(3)]
    step = jax.checkpoint(row.bound(implementation))

    def scanned(*stacked):
        return jax.lax.scan(lambda _, xs: (None, step(*xs)), None, stacked)[1]

    actual = jax.jit(both_passes(scanned))(*stack(entries))
    assert_same(actual, stack([plain(row, implementation)(*x) for x in entries]), row.dtype)


@rows_with_float64
def test_gradient_of_a_gradient(row, implementation):
    every = tuple(range(len(row.shapes)))
    check_second_derivative(
        row, implementation, lambda loss: jax.grad(loss_of(jax.grad(loss, every[:2])), every)
    )


@rows_with_float64
def test_hessian(row, implementation):
    last = len(row.shapes) - 1
    check_second_derivative(row, implementation, lambda loss: jax.hessian(loss, last))


@pytest.mark.host
@every_row
def test_forward_mode_under_xla(row):
    loss, last = loss_of(row.bound("xla")), len(row.shapes) - 1
    forward, reverse = (jax.jit(x(loss, last))(*row.arguments()) for x in (jax.jacfwd, jax.grad))
    # A forward-mode derivative has the result's dtype.
    assert_same(forward.astype(reverse.dtype), reverse, row.dtype)


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
@every_row_few_on_gpu
def test_mesh_of_one_device(row, implementation, kind):
    arguments = row.arguments()
    expected = plain(row, implementation)(*arguments)
    axis_types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * 2
    devices = list(expected[0][0].devices())
    mesh = jax.make_mesh((1, 1), ("data", "model"), axis_types, devices=devices)
    function = row.bound(implementation)
    if kind == "manual":
        function = jax.shard_map(function, in_specs=row.specs, out_specs=row.result_specs)
    with jax.set_mesh(mesh):
        placed = jax.device_put(arguments, tuple(NamedSharding(mesh, x) for x in row.specs))
        actual = jax.jit(both_passes(function))(*placed)
    assert_same(actual, expected, row.dtype)


@every_row_few_on_gpu
def test_export_and_run(row, implementation):
    arguments, function = row.arguments(), plain(row, implementation)
    platform = "cuda" if implementation and row.custom_calls else "cpu"
    export = jax.export.export(function, platforms=[platform], disabled_checks=jk.export_checks())
    assert_same(export(*arguments).call(*arguments), function(*arguments), row.dtype)


@every_row_few_on_gpu
def test_unknown_implementation_is_refused(row):
    with pytest.raises(ValueError, match='must be None, "cuda" or "xla", but got \'cudnn\''):
        jax.eval_shape(functools.partial(row.function, implementation="cudnn"), *row.arguments())


@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
@every_row_few_on_gpu
def test_strict_dtype_and_rank_promotion(row, implementation, reference):
    implementation = "xla" if reference else implementation
    arguments = row.arguments()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = jax.jit(both_passes(row.bound(implementation))).lower(*arguments)
    usual = plain(row, implementation)
    # As a rule the program is the usual one, which other tests run.
    if strict.as_text() != usual.lower(*arguments).as_text():
        assert_same(strict.compile()(*arguments), usual(*arguments), row.dtype)
