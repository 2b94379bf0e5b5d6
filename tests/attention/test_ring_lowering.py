"""What a ring's program holds, read without a GPU; its reach; and its bad arguments."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from attention_trial import both_passes, inputs
from call_sites import call_sites
from jaxkern._ops.attention.reference.attention import Options
from jaxkern._ops.attention.ring import Ring
from lowering import lower, parse
from ring_trial import AXIS, SEQUENCE, mesh_of, over_mesh

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]

FORWARD, BACKWARD = "jaxkern_attention_forward", "jaxkern_attention_backward"
PIECE = 16


def program(size, **options):
    arrays = inputs(size * PIECE, H=4, K=2, D=8)
    return functools.partial(both_passes, function=over_mesh(mesh_of(size)), **options), arrays


def transfers(text):
    """The type of each array that is sent, and to whom device 0 sends it."""
    pattern = r"collective_permute.*dense<\[\[0, (\d+)\].* -> tensor<(\w+)>"
    return {(kind, int(target)) for target, kind in re.findall(pattern, text)}


def test_kernels_get_pieces_and_only_neighbours_talk():
    text = lower(*program(8, is_causal=True, implementation="cuda"))
    for kernel in (FORWARD, BACKWARD):
        # The device's own piece, the loop, and the last piece, which is not sent on.
        assert call_sites(text, kernel) == 3
        _, operands, _ = parse(text, kernel)
        assert (operands["query"], operands["key"]) == ("2x16x4x8xbf16", "2x16x2x8xbf16")
    assert not re.search("all_gather|all_reduce|all_to_all|reduce_scatter|dot_general", text)
    assert transfers(text) == {("2x16x2x8xbf16", 1), ("2x16x2x8xf32", 1)}
    assert "x128x" not in "".join(re.findall(r"stablehlo\..*", text))


@pytest.mark.parametrize("manual", [{AXIS}, {AXIS, "data", "model"}])
def test_batch_and_heads_stay_split(manual):
    mesh = jax.make_mesh((2, 2, 2), ("data", AXIS, "model"), devices=jax.devices("cpu"))
    spec = P("data", AXIS, "model")
    function = over_mesh(mesh, spec if "data" in manual else SEQUENCE, axis_names=manual)
    arrays = jax.device_put(program(2)[1], NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        text = lower(functools.partial(both_passes, function=function, is_causal=True), arrays)
    calls = [x for x in text.splitlines() if "custom_call @jaxkern" in x]
    assert len(calls) == 4
    assert all("(tensor<1x16x2x8xbf16>, tensor<1x16x1x8xbf16>" in x for x in calls)


def test_short_window_takes_one_hop():
    text = lower(*program(8, is_causal=True, local_window_size=PIECE))
    assert "stablehlo.while" not in text
    assert call_sites(text, FORWARD) == call_sites(text, BACKWARD) == 2
    assert transfers(text) == {("2x16x2x8xbf16", 1), ("2x16x2x8xf32", 1), ("2x16x2x8xf32", 7)}


def test_ring_of_one_is_plain_attention():
    text = lower(*program(1, is_causal=True))
    assert "collective" not in text
    plain = lower(functools.partial(both_passes, is_causal=True), program(1)[1])
    assert parse(text, FORWARD) == parse(plain, FORWARD)
    assert call_sites(text, FORWARD) == call_sites(text, BACKWARD) == 1


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def runs_kernel(equation):
    inner = (x for jaxpr in jaxprs_in_params(equation.params) for x in equations(jaxpr))
    return any(x.primitive.name in (FORWARD, BACKWARD) for x in (equation, *inner))


@pytest.mark.parametrize("is_causal", [False, True])
def test_transfers_and_kernels_of_a_step_are_independent(is_causal):
    function, arrays = program(4, is_causal=is_causal)
    loops = [x for x in equations(jax.make_jaxpr(function)(arrays)) if x.primitive.name == "scan"]
    sent = []
    for loop in loops:
        sources, kinds = {}, []
        for equation in loop.params["jaxpr"].eqns:
            own = {"send"} if equation.primitive.name == "ppermute" else set()
            own |= {"kernel"} if runs_kernel(equation) else set()
            before = {y for x in equation.invars if isinstance(x, Var) for y in sources.get(x, ())}
            assert not (own and before)
            sources |= dict.fromkeys(equation.outvars, own | before)
            kinds += own
        assert kinds.count("kernel") == 1
        sent.append(kinds.count("send"))
    # Keys and values; then those and their gradients.
    assert sent == [2, 4]


def test_memory_does_not_grow_with_the_ring():
    def temporary_bytes(size):
        function, arrays = program(size, is_causal=True)
        return jax.jit(function).lower(arrays).compile().memory_analysis().temp_size_in_bytes

    assert 0 < temporary_bytes(8) <= temporary_bytes(4)


def test_policy_spares_the_second_forward_ring():
    def launches(policy):
        attend = over_mesh(mesh_of(4))
        layer = jax.checkpoint(lambda x: jnp.sin(attend(x, x, x)).sum(), policy=policy)
        text = lower(jax.value_and_grad(layer), inputs(32)["query"])
        return call_sites(text, FORWARD), call_sites(text, BACKWARD)

    assert launches(None) == (6, 3)
    assert launches(jk.save_attention) == (3, 3)


def test_export_for_more_devices_than_there_are():
    mesh = AbstractMesh((64,), (AXIS,), (AxisType.Explicit,))
    function, split = over_mesh(mesh), NamedSharding(mesh, SEQUENCE)
    x = jax.ShapeDtypeStruct((1, 128, 2, 8), jnp.bfloat16, sharding=split)
    passes = jax.jit(functools.partial(both_passes, function=function, is_causal=True))
    export = jax.export.export(passes, platforms=["cuda"], disabled_checks=jk.export_checks())
    exported = export(dict.fromkeys(("query", "key", "value", "out_grad"), x))
    assert exported.nr_devices == 64
    assert call_sites(exported.mlir_module(), BACKWARD) == 3


def test_fallback_names_the_ring():
    x = inputs(8, D=520)["query"]
    with pytest.warns(jk.FallbackWarning, match="jaxkern.ring_attention .* up to 512"):
        lower(over_mesh(mesh_of(2)), x, x, x)


def test_pieces_travel_as_far_as_they_are_seen_and_no_further():
    sides = (0, 1, 2, 3, 4, 7, None)
    for size, T, S, left, right in itertools.product((1, 2, 5), (1, 3), (1, 2, 3), sides, sides):
        ring = Ring(AXIS, size, T, S, Options(1.0, 0, False, (left, right), None, 0, None, False))
        gap = np.subtract.outer(np.arange(size * T), np.arange(size * S))
        seen = (gap <= (99 if left is None else left)) & (-gap <= (99 if right is None else right))
        blocks = seen.reshape(size, T, size, S).any((1, 3))
        device, owner = np.indices(blocks.shape)
        (least, greatest), offsets = ring.visible_offsets(), ring.offset(device, owner)
        np.testing.assert_array_equal((least <= offsets) & (offsets <= greatest), blocks)

        visited = [0, *(way * (hop + 1) % size for way, hops in ring.legs() for hop in range(hops))]
        distances = (device - owner)[blocks]
        assert len(set(visited)) == len(visited)
        assert set(distances % size) <= set(visited)
        assert len(visited) == min(np.ptp(distances) + 1, size)


X = np.ones((2, 8, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"axis_name": "rung"}, ValueError, "enclosing jax.shard_map, but got 'rung'"),
        ({"axis_name": None}, TypeError, "one mesh axis, but got None"),
        ({"axis_name": (AXIS, "data")}, TypeError, "one mesh axis"),
        ({"key": X, "value": X}, ValueError, r"key must be split over 'ring'.*\(2, 8, 2, 4\)"),
        ({"query": X}, ValueError, "query must be split over 'ring'"),
        ({"value": X}, ValueError, "the same length S"),
        ({"segment_ids": np.zeros((2, 8), int)}, ValueError, r"must have the shape \(2, 4\)"),
        ({"local_window_size": -1}, ValueError, "none negative"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"is_causal": 1}, TypeError, "is_causal must be a Python bool"),
        ({"scale": np.ones(2)}, ValueError, "one number for all scores"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be"),
        ({"layout": "striped"}, ValueError, "or \"zigzag\", but got 'striped'"),
        ({"sinks": np.ones(3)}, ValueError, r"sinks must have the shape \(2,\)"),
        ({"bias": X}, TypeError, "bias"),
    ],
)
def test_bad_arguments(changes, error, message):
    def attend(x):
        return jk.ring_attention(**{"query": x, "key": x, "value": x, "axis_name": AXIS} | changes)

    with pytest.raises(error, match=message):
        jax.eval_shape(jax.shard_map(attend, mesh=mesh_of(2), in_specs=SEQUENCE, out_specs=P()), X)


def test_outside_shard_map():
    with pytest.raises(ValueError, match=r"enclosing jax\.shard_map"):
        jk.ring_attention(X, X, X, axis_name=AXIS)


def test_positions_must_fit_int32():
    x = jax.ShapeDtypeStruct((1, 2**31, 1, 8), np.float32)
    with pytest.raises(ValueError, match="4 pieces of 536870912"):
        jax.eval_shape(over_mesh(mesh_of(4)), x, x, x)
