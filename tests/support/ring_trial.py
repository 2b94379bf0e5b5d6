"""`ring_attention` as a function of the whole sequence, so that attention's checks apply to it."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from attention_trial import assert_results, both_passes, exact, run, run_on_cpu

AXIS = "ring"
SEQUENCE = P(None, AXIS)


def mesh_of(size, platform="cpu"):
    return Mesh(np.array(jax.devices(platform)[:size]), (AXIS,))


def over_mesh(mesh, spec=SEQUENCE, **mapping):
    def function(query, key, value, scale=None, segment_ids=None, sinks=None, **options):
        scaling = {"scale": scale}
        traced, static = (scaling, {}) if isinstance(scale, jax.Array) else ({}, scaling)

        def attend(inputs, ids, sinks, traced):
            given = options | static | traced
            return jk.ring_attention(*inputs, axis_name=AXIS, segment_ids=ids, sinks=sinks, **given)

        specs = (spec, P(*spec[:2]), P(*spec[2:]), P())
        mapped = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=spec, **mapping)
        return mapped((query, key, value), segment_ids, sinks, traced)

    return function


def in_zigzag(ring, size):
    """Takes and gives tokens in their plain order, and runs `ring` on them in a zigzag."""

    def function(query, key, value, segment_ids=None, **options):
        whole = query, key, value, segment_ids
        *inputs, ids = jax.tree.map(lambda x: x[:, jk.zigzag_order(x.shape[1], size)], whole)
        results = ring(*inputs, segment_ids=ids, layout="zigzag", **options)
        return jax.tree.map(lambda x: x[:, jk.zigzag_order(x.shape[1], size).argsort()], results)

    return function


def run_under_vmap(size, arrays, layout="contiguous", **options):
    """A ring whose members share one device, so that one GPU can run all of its blocks."""
    function = functools.partial(jk.ring_attention, axis_name=AXIS, layout=layout)
    shared = {name: x for name, x in arrays.items() if name == "sinks"}

    def member(pieces):
        return both_passes(pieces | shared, function=function, **options)

    def order(length):
        return jk.zigzag_order(length, size) if layout == "zigzag" else np.arange(length)

    def split(x):
        return x[:, order(x.shape[1])].reshape(len(x), size, -1, *x.shape[2:])

    def join(x):
        return x.reshape(len(x), -1, *x.shape[3:])[:, order(size * x.shape[2]).argsort()]

    pieces = jax.tree.map(split, {name: x for name, x in arrays.items() if name not in shared})
    results = jax.device_get(jax.jit(jax.vmap(member, 1, 1, axis_name=AXIS))(pieces))
    return {name: x.sum(1) if name == "sinks_grad" else join(x) for name, x in results.items()}


def assert_right(actual, arrays, **options):
    """Holds a ring to the oracle, by the error of attention's reference on one device."""
    reference = run_on_cpu(arrays, **options)
    assert_results(actual, reference, exact(arrays, **options), arrays["query"].dtype)


def check(function, arrays, implementation=None, **options):
    actual = run(arrays, function=function, implementation=implementation, **options)
    assert_right(actual, arrays, **options)
    return actual
