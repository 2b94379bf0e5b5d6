"""The zigzag layout: its order, its results, and the work that it gives each device."""

import collections
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from attention_trial import both_passes, inputs, run, with_residual_grad
from call_sites import call_sites
from jaxkern._mechanism import primitive
from jaxkern._ops.attention.reference.attention import Options
from jaxkern._ops.attention.ring import Ring
from lowering import lower, parse
from ring_trial import (
    AXIS,
    SEQUENCE,
    assert_right,
    check,
    in_zigzag,
    mesh_of,
    over_mesh,
    run_under_vmap,
)
from rounding import assert_same

host = pytest.mark.host

FORWARD, BACKWARD = "jaxkern_attention_forward", "jaxkern_attention_backward"


def small(T=24, S=None, dtype=np.float32):
    return with_residual_grad(inputs(T, S, H=4, K=2, D=8, E=5, dtype=dtype))


def zigzag_over(size):
    return in_zigzag(over_mesh(mesh_of(size)), size)


def documents(length):
    return np.sort(np.random.default_rng(0).integers(0, 3, (2, length), np.int32))


@host
@pytest.mark.parametrize(
    ("length", "devices", "expected"),
    [(6, 3, [0, 5, 1, 4, 2, 3]), (8, 2, [0, 1, 6, 7, 2, 3, 4, 5]), (2, 1, [0, 1]), (0, 4, [])],
)
def test_order(length, devices, expected):
    order = jk.zigzag_order(length, devices)
    assert (order.dtype, order.tolist()) == (np.int32, expected)


@host
@pytest.mark.parametrize(
    ("length", "devices", "error", "message"),
    [
        (12, 4, ValueError, r"multiple of 2 \* devices = 8, but got 12. Pad the sequence to 16"),
        (-8, 4, ValueError, r"length must lie in \[0, 2\*\*31\), but got -8"),
        (2**31, 4, ValueError, "length must lie in"),
        (8, 0, ValueError, "devices must be at least 1"),
        (8.0, 2, TypeError, "length must be a Python int"),
    ],
)
def test_bad_order(length, devices, error, message):
    with pytest.raises(error, match=message):
        jk.zigzag_order(length, devices)


@host
def test_shard_of_odd_length():
    x = small(6)["query"]
    with pytest.raises(ValueError, match=r"query has the odd length 3\. Pad the sequence"):
        jax.eval_shape(functools.partial(over_mesh(mesh_of(2)), layout="zigzag"), x, x, x)


@host
@pytest.mark.parametrize(
    ("size", "T", "S", "options"),
    [
        (4, 24, 24, {"local_window_size": (2, 3)}),
        (3, 12, 18, {"is_causal": True}),
    ],
)
def test_equals_attention_over_the_whole_sequence(size, T, S, options):
    check(zigzag_over(size), small(T, S), **options)


@host
@pytest.mark.parametrize("choice", [None, "xla"])
def test_options_together(choice):
    arrays = small(dtype=jnp.bfloat16) | {"scale": np.float32(0.4), "segment_ids": documents(24)}
    arrays["sinks"] = np.array([-1, 0, 1, 2], np.float32)
    check(zigzag_over(2), arrays, choice, is_causal=True, softcap=3.0)


@host
def test_beside_explicit_data_and_tensor_axes():
    mesh = jax.make_mesh((2, 2, 2), ("data", AXIS, "model"), devices=jax.devices("cpu"))
    arrays = small() | {"scale": np.float32(0.3), "sinks": np.arange(4, dtype=np.float32)}
    order, specs = jk.zigzag_order(24, 2), {0: P(), 1: P("model")}

    def reordered(arrays):
        return {name: x[:, order] if x.ndim > 1 else x for name, x in arrays.items()}

    def attend(query, key, value, sinks, scale, **options):
        def ring(inputs, sinks, scale):
            return jk.ring_attention(*inputs, axis_name=AXIS, sinks=sinks, scale=scale, **options)

        mapped = jax.shard_map(
            ring, in_specs=(SEQUENCE, P(), P()), out_specs=SEQUENCE, axis_names={AXIS}
        )
        return mapped((query, key, value), sinks, scale)

    expected = reordered(run(arrays, is_causal=True))
    with jax.set_mesh(mesh):
        placed = {
            name: jax.device_put(x, specs.get(x.ndim, P("data", AXIS, "model")))
            for name, x in reordered(arrays).items()
        }
        actual = run(placed, function=attend, is_causal=True, layout="zigzag")
    assert_same(actual, expected, np.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "S", "options"),
    [
        (2, 432, {"is_causal": True}),
        (3, 432, {"local_window_size": (100, 30)}),
        (3, 822, {"is_causal": True, "softcap": 5.0}),
    ],
)
def test_all_blocks_on_one_device(implementation, kernel_path, size, S, options):
    arrays = with_residual_grad(inputs(432, S, H=2, K=1))
    arrays["segment_ids"] = documents(432), documents(S)
    actual = run_under_vmap(size, arrays, "zigzag", implementation=implementation, **options)
    assert_right(actual, arrays, **options)


@host
def test_under_causality_all_devices_do_the_same_work(monkeypatch):
    # No other test has this head size, so none shares a traced program with this one.
    size, chunk, head_size = 4, 3, 7
    bind, scores = primitive.bind, collections.defaultdict(list)

    def counting_bind(call, *operands):
        arrays = call.named(operands)
        T, S = arrays["query"].shape[-3], arrays["key"].shape[-3]

        def count(device, offset):
            # Of the blocks that run, the kernels compute only what lies under the diagonal.
            scores[call.direction.name, int(device)].append(np.tri(T, S, offset.item()).sum())

        offset = arrays.get("query_offset", call.options.query_offset)
        jax.debug.callback(count, jax.lax.axis_index(AXIS), jnp.asarray(offset))
        return bind(call, *operands)

    def work(layout):
        scores.clear()
        arrays = inputs(2 * size * chunk, H=1, D=head_size, batch=(1,))
        run(arrays, function=over_mesh(mesh_of(size)), is_causal=True, layout=layout)
        jax.effects_barrier()
        return [[sorted(scores[x, device]) for device in range(size)] for x in (FORWARD, BACKWARD)]

    monkeypatch.setattr(primitive, "bind", counting_bind)
    each = [np.tri(chunk).sum()] * 2 + [chunk**2] * (2 * size - 1)
    assert work("zigzag") == [[each] * size] * 2
    for devices in work("contiguous"):
        assert sum(map(sum, devices)) == size * sum(each)
        assert sum(devices[-1]) > 1.7 * sum(each)


@host
def test_every_visible_block_is_visited_once():
    sides = (0, 1, 4, 9, None)
    for size, T, S, left, right in itertools.product((2, 5), (1, 3), (2, 3), sides, sides):
        options = Options(1.0, 0, False, (left, right), None, 0, None, False)
        ring = Ring(AXIS, size, T, S, options, chunks=2)
        gap = np.subtract.outer(*(jk.zigzag_order(2 * size * x, size) for x in (T, S)))
        seen = (gap <= (99 if left is None else left)) & (-gap <= (99 if right is None else right))

        visits = np.zeros((size, 2, size, 2), int)
        trips = [[way * (hop + 1) for hop in range(hops)] for way, hops in ring.legs()]
        for trip in [[0], *trips]:
            for (i, j, is_certain), distance in itertools.product(ring.blocks(trip), trip):
                device = np.arange(size)
                owner = (device - distance) % size
                is_visible = ring.is_visible(ring.offset(device, owner, i, j))
                visits[device, i, owner, j] += is_certain | is_visible
        np.testing.assert_array_equal(visits, seen.reshape(size, 2, T, size, 2, S).any((2, 5)))


def lowered(size, **options):
    function = functools.partial(both_passes, function=over_mesh(mesh_of(size)), **options)
    return lower(function, inputs(size * 16, H=4, K=2, D=8))


@host
@pytest.mark.usefixtures("extension")
def test_kernels_get_chunks():
    text = lowered(8, is_causal=True, layout="zigzag", implementation="cuda")
    for kernel in (FORWARD, BACKWARD):
        # No early chunk sees a late one. That leaves three blocks of the own shard, the loop's
        # and the last.
        assert call_sites(text, kernel) == 9
        _, operands, _ = parse(text, kernel)
        assert (operands["query"], operands["key"]) == ("2x8x4x8xbf16", "2x8x2x8xbf16")
    assert not re.search("all_gather|all_reduce|all_to_all|reduce_scatter|dot_general", text)


@host
@pytest.mark.usefixtures("extension")
@pytest.mark.parametrize(("size", "options"), [(2, {}), (1, {"is_causal": True})])
def test_shards_stay_whole_where_the_layout_makes_no_difference(size, options):
    assert lowered(size, layout="zigzag", **options) == lowered(size, **options)


@host
@pytest.mark.usefixtures("extension")
def test_export_of_a_short_window_has_no_loop():
    mesh = AbstractMesh((64,), (AXIS,), (AxisType.Explicit,))
    x = jax.ShapeDtypeStruct((1, 1024, 2, 8), jnp.bfloat16, sharding=NamedSharding(mesh, SEQUENCE))
    options = {"is_causal": True, "local_window_size": 8, "layout": "zigzag"}
    attend = jax.jit(functools.partial(over_mesh(mesh), sinks=np.zeros(2), **options))
    export = jax.export.export(attend, platforms=["cuda"], disabled_checks=jk.export_checks())
    text = export(x, x, x).mlir_module()
    assert "stablehlo.while" not in text
    # Three blocks of the own shard, and one of each neighbour's.
    assert call_sites(text, FORWARD) == 5
