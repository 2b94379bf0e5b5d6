"""Token by token, a module gives what it gives for the whole sequence, under every option."""

import functools

import numpy as np
import pytest

pytest.importorskip("flax")

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkern as jk
from flax_trial import (
    ATTENTION,
    CAUSAL_MASK,
    FLAX,
    KEY,
    LENGTH,
    X,
    assert_close,
    both,
    build,
    libraries,
)

WINDOW = {"local_window_size": (2, 0)}
IDS = np.array([[0, 0, 1, 1, 1, 2], [5, 5, 5, 2**40, 2**40, 2**40]])
OPTIONS = {
    "window": WINDOW,
    "is_causal": {"is_causal": True},
    "alibi": {"alibi_slopes": np.float32([0.5, 2])},
    "lengths": {"query_seq_lengths": np.array([4, 2]), "key_value_seq_lengths": np.array([3, 6])},
    "segments": {"segment_ids": IDS},
    "bias": {"bias": np.random.default_rng(0).normal(size=(2, LENGTH, LENGTH)).astype("f4")},
    "offset": WINDOW | {"query_offset": -1},
    "offsets": WINDOW | {"query_offset": np.int32([1, -1])},
}


def assert_decodes(library, function, mask=None, expected_function=None, wrap=jax.jit):
    """`mask` is `[T, S]`, and each step gets its row."""
    settings = {"attention_fn": function, "precision": "highest"}
    whole = settings | {"attention_fn": expected_function or function}
    whole_mask = CAUSAL_MASK if mask is None else CAUSAL_MASK * mask
    module = build(library, ATTENTION, decode=True, **settings)
    if isinstance(module, nnx.Module):
        expected = nnx.jit(lambda x: x(X, mask=whole_mask))(build(library, ATTENTION, **whole))
        module.init_cache(X.shape)
        graph, state = nnx.split(module)

        def step(state, x, mask):
            module = nnx.merge(graph, state, copy=True)
            return module(x, mask=mask), nnx.state(module)
    else:
        plain = build(library, ATTENTION, **whole)
        state = jax.jit(module.init)(KEY, X)
        expected = jax.jit(plain.apply)({"params": state["params"]}, X, mask=whole_mask)

        def step(state, x, mask):
            out, cache = module.apply(state, x, mask=mask, mutable="cache")
            return out, state | cache

    step, steps = wrap(step), []
    for i in range(LENGTH):
        row = None if mask is None else mask[None, None, i : i + 1]
        out, state = step(state, X[:, i : i + 1], row)
        steps.append(out)
    assert_close(np.concatenate(steps, axis=1), expected)


def bound(api, implementation, **options):
    return functools.partial(
        getattr(jk, api).attention_fn, implementation=implementation, **options
    )


@both
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option(api, options, implementation):
    assert_decodes(getattr(jk, api), bound(api, implementation, **options))


@both
def test_flax_own_module_with_a_mask_that_hides_the_newest_key(api, implementation):
    function = bound(api, implementation, **WINDOW, **OPTIONS["alibi"])
    assert_decodes(FLAX[api], function, mask=1 - np.eye(LENGTH, dtype=np.float32))


@both
def test_a_jitted_function_in_between(api, implementation):
    inner = jax.jit(bound(api, implementation, precision="highest", **WINDOW))

    def function(query, key, value, mask=None, **_):
        return inner(query, key, value, mask=mask)

    assert_decodes(getattr(jk, api), function, wrap=lambda step: step)


@both
def test_a_function_that_finds_the_position_itself(api, implementation):
    inner = bound(api, implementation, precision="highest", **WINDOW)

    def function(query, key, value, mask=None, **_):
        offset = 0 if mask is None else (mask[0, 0, 0] != 0).sum() - 1
        return inner(query, key, value, mask=mask, query_offset=offset)

    assert_decodes(getattr(jk, api), function, expected_function=inner)


@pytest.mark.host
@both
def test_a_function_that_passes_nothing_on_is_refused(api):
    def function(query, key, value, **_):
        return getattr(jk, api).attention_fn(query + 1, key + 1, value + 1, **WINDOW)

    with pytest.raises(ValueError, match="Give it a parameter `mask`"):
        assert_decodes(getattr(jk, api), function)


@both
def test_one_query_that_is_not_decoded_stands_first(api, implementation):
    function = bound(api, implementation, local_window_size=(0, 1))
    for library in libraries(api):
        module = build(library, ATTENTION, attention_fn=function, precision="highest")
        if api == "linen":
            module = module.bind(jax.jit(module.init)(KEY, X))
        actual = jax.jit(lambda m=module: m(X[:, :1], X, mask=jnp.ones((1, 1, 1, LENGTH))))()
        assert_close(actual, jax.jit(lambda m=module: m(X[:, :1], X[:, :2]))())


def test_nnx_keeps_a_bound_is_causal_unless_the_call_has_one(implementation):
    def run(function, **call):
        module = build(jk.nnx, ATTENTION, attention_fn=function, precision="highest")
        return nnx.jit(lambda module: module(X, **call))(module)

    causal, full = bound("nnx", implementation, is_causal=True), bound("nnx", implementation)
    assert_close(run(causal), run(full, mask=CAUSAL_MASK))
    assert_close(run(causal, is_causal=False), run(full))
