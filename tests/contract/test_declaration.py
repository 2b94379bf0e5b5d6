"""An `Operation` refuses a declaration that contradicts itself, and derives its sharded forms."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jaxkern._mechanism import flattening, pairing, primitive
from jaxkern._mechanism.declaration import Derived, Exchange, Operation, Pass

pytestmark = pytest.mark.host


def body(operands, options):
    return {"out": operands["x"]}


def bodies(mesh_axes):
    """Each body gives away which it is, and the mesh axes that it was made for."""
    return [
        (lambda *_, x=x: (x, "plain", mesh_axes), lambda *_, x=x: (x, "kernel", mesh_axes))
        for x in ("forward", "backward")
    ]


AXES = {"x": "halves heads width", "key": "key_heads width", "out": "heads width"}
TOY = Operation(
    name="toy",
    forward=Pass("toy_forward", body, workspace=lambda buffers: 8, aliases={"out": "x"}),
    backward=Pass("toy_backward", body),
    axes=AXES | {"key_grad": "heads width", "score_grad": "heads"},
    fixed_sizes={"halves": 2},
    independent={"heads"},
    exchange=Exchange("width", bodies, {"out"}),
    groups={"key_heads": "heads"},
    hands_on={"halves": "heads"},
    broadcast={"key"},
    results=lambda operands, options: {"out": operands["x"].dtype},
    checkpoint_names={"out": "toy_out"},
    required={"out", "x_grad"},
    derived={"key_grad": Derived("score_grad", body)},
    uncovered=lambda operands, options: None,
    attributes=lambda options: {},
)

MISTAKES = {
    "independent names the unknown axis 'head' .did you mean 'heads'": {"independent": {"head"}},
    "independent must be a collection of names": {"independent": "heads"},
    "fixed_sizes names the unknown axis 'half'": {"fixed_sizes": {"half": 2}},
    "exchange.axis names the unknown axis 'wide'": {"exchange": Exchange("wide", bodies)},
    "groups names the unknown axis 'kv_heads'": {"groups": {"kv_heads": "heads"}},
    "groups names the unknown axis 'head'": {"groups": {"key_heads": "head"}},
    "granules names the unknown axis 'wide'": {"granules": {"wide": 32}},
    "hands_on names the unknown axis 'half'": {"hands_on": {"half": "heads"}},
    "axes repeats an axis of 'out'": {"axes": TOY.axes | {"out": "heads heads"}},
    "'batch0', which is reserved": {"axes": TOY.axes | {"out": "batch0 heads"}},
    "axes names the unknown gradient 'keys_grad'": {"axes": TOY.axes | {"keys_grad": ""}},
    "broadcast names the unknown array 'bias'": {"broadcast": {"bias"}},
    "broadcast names the unknown array 'x_grad'": {"broadcast": {"x_grad"}},
    "checkpoint_names names the unknown array 'lse'": {"checkpoint_names": {"lse": "toy_lse"}},
    "required names the unknown array 'y_grad'": {"required": {"y_grad"}},
    "complete names the unknown array 'y'": {"exchange": Exchange("width", bodies, {"y"})},
    "aliases names the unknown array 'y'": {"backward": Pass("b", body, aliases={"x_grad": "y"})},
    "equal_grads names the unknown gradient 'x'": {"equal_grads": {"key_grad": "x"}},
    "derived names the unknown gradient 'key'": {"derived": {"key": Derived("score_grad", body)}},
    "derived names the unknown array 'y'": {"derived": {"key_grad": Derived("y", body)}},
    "'width' is both independent and exchanged": {"independent": {"heads", "width"}},
    "groups maps 'key_heads', which devices may split": {"independent": {"heads", "key_heads"}},
    "groups maps to 'halves', which devices may not": {"groups": {"key_heads": "halves"}},
    "hands_on needs 'width' right after 'halves' in 'x'": {"hands_on": {"halves": "width"}},
    "pools names the unknown axis 'head' .did you mean 'heads'": {"pools": "head"},
    "pools names 'width', which is not independent": {"pools": "width"},
    "pools needs 'heads' to be the first axis of 'x'": {"pools": "heads"},
    "derived needs a backward pass": {"backward": None},
    "recomputes needs a backward pass": {"backward": None, "recomputes": True},
    "both passes are called 'toy_forward'": {"backward": TOY.forward},
    "the composite 'toy_forward'": {"forward": dataclasses.replace(TOY.forward, composite=body)},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused(message):
    with pytest.raises(ValueError, match=f"toy is misdeclared: .*{message}"):
        dataclasses.replace(TOY, **MISTAKES[message])


def test_only_broadcast_arrays_may_lack_the_pooled_axis():
    axes = TOY.axes | {"x": "heads halves width"}
    pooled = dataclasses.replace(TOY, axes=axes, hands_on={}, pools="heads")
    with pytest.raises(ValueError, match=r"misdeclared: pools needs 'heads' [^;]* of 'key'\.$"):
        dataclasses.replace(pooled, broadcast=())
    # A result counts too, and so does an array that has no named axis.
    with pytest.raises(ValueError, match=r"misdeclared: pools needs 'heads' [^;]* of 'out'\.$"):
        dataclasses.replace(pooled, axes=axes | {"out": ""})


def test_all_mistakes_are_listed():
    with pytest.raises(ValueError, match=r"axis 'rows'.*array 'bias'"):
        dataclasses.replace(TOY, fixed_sizes={"rows": 1}, broadcast={"bias"})


def test_spreading_an_axis_that_another_field_names_is_refused():
    with pytest.raises(ValueError, match=r"exchange\.axis names the unknown axis 'width'"):
        flattening.spread(TOY, width=2)


@pytest.mark.parametrize("field", ["results", "saved"])
def test_names_from_a_function_are_checked_when_it_is_called(field, monkeypatch):
    # The toy has no primitives: registering it would add it to every list of operations.
    monkeypatch.setattr(primitive, "bind", primitive.trace_reference)
    operation = dataclasses.replace(
        TOY, **{field: lambda operands, options: {"out": jnp.float32, "outs": jnp.float32}}
    )
    operands = {"x": jnp.ones((2, 4, 8)), "key": jnp.ones((2, 8))}

    def loss(operands):
        return pairing.apply(operation, operands, None, None, ("out",))[0].sum()

    with pytest.raises(ValueError, match=f"{field} names the unknown array 'outs'"):
        jax.eval_shape(jax.grad(loss), operands)


def test_a_shard_can_be_split_again():
    shard = TOY.on_shard(("outer",)).on_shard(("inner",))
    for name, own, whole in zip(("forward", "backward"), shard.passes, TOY.passes, strict=True):
        assert own.name == whole.name
        assert own.reference({}, None) == (name, "plain", ("outer", "inner"))
        assert own.composite({}, None) == (name, "kernel", ("outer", "inner"))
    assert shard.exchange.complete == {"out"}


def test_a_shard_is_made_once_so_that_tracing_is_cached():
    assert TOY.on_shard(("model",)) is TOY.on_shard(("model",))
