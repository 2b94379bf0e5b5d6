"""The calls that the checks of safety share reach every handler."""

import re
from pathlib import Path

import jax
import pytest

from jaxkern._mechanism import primitive
from lowering import custom_calls, steps_of
from registry import CALLS

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("extension")]


def test_every_custom_call_is_reached():
    reached = set()

    def lower(step):
        traced = jax.jit(step.function).trace(*step.arguments)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        targets = custom_calls(text) + steps_of(text)
        assert targets or step.name == "backward"
        reached.update(targets)
        return traced.out_info

    for call in CALLS.values():
        call.for_each_pass("cuda", lower)
    sources = "".join(x.read_text() for x in Path(__file__).parents[2].glob("cc/**/*handlers.cc"))
    assert {*reached, *primitive.STORED_CALLS} == set(re.findall(r'"(jaxkern_\w+)"', sources))
