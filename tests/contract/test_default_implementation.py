"""`default_implementation`, and forward mode with and without it."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from lowering import custom_calls, lower
from registry.marks import every_row
from rounding import assert_same

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]

X = np.linspace(-1, 2, 8, dtype=np.float32)
SOFTMAX = ["jaxkern_softmax_forward"]
FORWARD_MODES = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
    "jacfwd": lambda f: lambda x: (jax.jacfwd(f)(x) * x[None]).sum(-1),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
}


def calls_of(jitted):
    return custom_calls(jitted.trace(X).lower(lowering_platforms=("cuda",)).as_text())


def test_it_is_part_of_the_cache_key_and_nests():
    jitted = jax.jit(lambda x: jk.softmax(x))
    assert calls_of(jitted) == SOFTMAX
    with jk.default_implementation("xla"):
        assert calls_of(jitted) == []
        with jk.default_implementation(None):
            assert calls_of(jitted) == SOFTMAX
        assert calls_of(jitted) == []
    assert calls_of(jitted) == SOFTMAX


def test_a_compiled_function_follows_it():
    jitted = jax.jit(lambda x: jk.softmax(x))
    expected = jitted(X)
    with pytest.raises(RuntimeError, match="outside any default_implementation"):  # noqa: SIM117
        with jk.default_implementation("cuda"):
            jitted(X)
    np.testing.assert_array_equal(jitted(X), expected)


def test_an_argument_wins():
    with jk.default_implementation("xla"):
        assert custom_calls(lower(lambda x: jk.softmax(x, implementation="cuda"), X)) == SOFTMAX
    with jk.default_implementation("cuda"):
        assert custom_calls(lower(lambda x: jk.softmax(x, implementation="xla"), X)) == []


def test_each_thread_has_its_own():
    def calls():
        return custom_calls(lower(jk.softmax, X))

    with jk.default_implementation("xla"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (pool.submit(calls).result(), calls()) == (SOFTMAX, [])


@pytest.mark.parametrize(("inner", "outer", "count"), [("xla", None, 0), (None, "xla", 1)])
def test_a_later_derivative_keeps_the_choice(inner, outer, count):
    @jax.jit
    @jax.checkpoint
    def loss(x):
        with jk.default_implementation(inner):
            return jk.softmax(x)[0]

    with jk.default_implementation(outer):
        assert custom_calls(lower(jax.grad(loss), X)).count("jaxkern_softmax_backward") == count


def test_an_unknown_value_is_refused():
    with pytest.raises(ValueError, match="but got 'cudnn'"), jk.default_implementation("cudnn"):
        pass


@every_row
def test_every_operation_runs_forward_mode_on_its_reference(row):
    def tangents(*arguments):
        return jax.jvp(functools.partial(row.function, implementation=None), arguments, arguments)

    with jk.default_implementation("xla"):
        assert custom_calls(lower(tangents, *row.arguments())) == []


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("mode", FORWARD_MODES.values(), ids=FORWARD_MODES)
def test_the_fix_that_forward_mode_names_works(mode, wrap):
    tangent = wrap(mode(jk.softmax))
    with pytest.raises(TypeError, match=r'jaxkern\.softmax .*default_implementation\("xla"\)'):
        tangent(X)
    with jk.default_implementation("xla"):
        assert_same(tangent(X), mode(jax.nn.softmax)(X), np.float32)


def test_forward_mode_over_the_gradient_of_another_argument():
    def mixed(implementation):
        def loss(x, scale):
            return jnp.sin(jk.rms_norm(x, scale, implementation=implementation)).sum()

        return jax.jit(jax.jacfwd(jax.grad(loss), 1))(X, X + 2)

    assert_same(mixed(None), mixed("xla"), np.float32)
