"""The operations that the contract and sharding suites check. A new operation adds a row."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern as jk


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    function: Callable
    """From floating arrays and `implementation` to a tuple of arrays."""
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple
    specs: tuple[P, ...]
    """A layout of the arguments over "data" and "model" that needs no gather."""
    result_specs: tuple[P, ...]
    custom_calls: tuple[str, ...] = ()
    """The forward and the backward call, or nothing if no kernel covers the row."""

    @property
    def dtype(self):
        return self.dtypes[0]

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return tuple(np.asarray(rng.standard_normal(shape)).astype(dtype) for shape, dtype in pairs)

    def bound(self, implementation):
        chosen = implementation if self.custom_calls or implementation == "xla" else None
        return functools.partial(self.function, implementation=chosen)


def both_passes(function):
    """A function of the same arguments that gives the results and every gradient."""

    def run(*arguments):
        results, vjp = jax.vjp(function, *arguments)
        return results, vjp(jax.tree.map(jnp.cos, results))

    return run


def _attention(query, key, value, scale, *, implementation):
    return jk.dot_product_attention(
        query,
        key,
        value,
        scale=0.25 + scale / 64,
        is_causal=True,
        query_offset=2,
        return_residual=True,
        implementation=implementation,
    )


def _attention_with_weights(query, key, value, bias, sinks, *, implementation):
    options = {"softcap": 5.0, "local_window_size": (4, 3), "precision": "highest"}
    out = jk.dot_product_attention(
        query, key, value, bias, sinks=sinks, implementation=implementation, **options
    )
    return (out,)


_HEADS = P("data", None, "model", None)

ROWS = [
    Row(
        "attention",
        _attention,
        shapes=((2, 10, 4, 16), (2, 12, 2, 16), (2, 12, 2, 16), ()),
        dtypes=(jnp.bfloat16,) * 3 + (jnp.float32,),
        specs=(_HEADS, _HEADS, _HEADS, P()),
        result_specs=(_HEADS, P("data", None, "model")),
        custom_calls=("jaxkern_attention_forward", "jaxkern_attention_backward"),
    ),
    Row(
        "attention_with_weights",
        _attention_with_weights,
        shapes=((2, 6, 4, 5), (2, 7, 4, 5), (2, 7, 4, 5), (6, 7), (4,)),
        dtypes=(jnp.float32,) * 5,
        specs=(_HEADS, _HEADS, _HEADS, P(), P("model")),
        result_specs=(_HEADS,),
    ),
]

every_row = pytest.mark.parametrize(
    "row",
    [pytest.param(x, id=x.name, marks=() if x.custom_calls else pytest.mark.host) for x in ROWS],
)
rows_with_kernels = pytest.mark.parametrize(
    "row", [x for x in ROWS if x.custom_calls], ids=lambda row: row.name
)
