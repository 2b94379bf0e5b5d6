"""Programs that were exported earlier still fit the handlers, and still run.

Today's lowering of the same program may differ from the stored one in any way.
"""

import functools
import re
import types
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from jaxkern import _extension
from jaxkern._mechanism import primitive
from jaxkern._ops.attention import attention_buffers
from jaxkern._ops.kv_cache import decode_buffers
from lowering import NEVER_EXPORTED, custom_calls, lower, parse
from registry import EXPORTS
from registry.export_case import FOLDER
from rounding import assert_same

every_case = pytest.mark.parametrize("name", EXPORTS)
ADVICE = "this breaks exported programs; see docs/internals/architecture.md#exported-programs"
CC = Path(__file__).parents[2] / "cc"
HANDLERS = sorted(CC.rglob("*handlers.cc"))
DTYPES = {
    "i1": jnp.bool_,
    "i8": jnp.int8,
    "i32": jnp.int32,
    "ui8": jnp.uint8,
    "ui16": jnp.uint16,
    "ui32": jnp.uint32,
    "f8E4M3FN": jnp.float8_e4m3fn,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
    "f64": jnp.float64,
}


class CustomCall(NamedTuple):
    target: str
    attributes: dict
    buffers: dict
    """The operands and then the results, by name."""


def read_calls(text):
    def shaped(tensor):
        *shape, dtype = tensor.split("x")
        return jax.ShapeDtypeStruct(tuple(map(int, shape)), DTYPES[dtype])

    calls = []
    for line in re.sub(r" loc\(.*", "", text).splitlines():
        for target in custom_calls(line):
            attributes, operands, results = parse(line, target)
            buffers = {name: shaped(x) for name, x in (operands | results).items()}
            calls.append(CustomCall(target, attributes, buffers))
    return calls


def needed_workspace(call):
    """The bytes that today's handler asks of a call with these buffers."""
    buffers = {name: x for name, x in call.buffers.items() if name != "workspace"}
    if call.target in ("jaxkern_attention_forward", "jaxkern_attention_backward"):
        sizes = attention_buffers._sizes(buffers, buffers["residual"].shape)
        options = types.SimpleNamespace(reproducible=call.attributes.get("reproducible") == "true")
        return attention_buffers._workspace(buffers, sizes, buffers["out"].dtype, options)
    if call.target == "jaxkern_quantized_matmul":
        return 0  # It splits the product as far as its workspace allows.
    if call.target == "jaxkern_gather_kv":
        return 0
    if call.target == "jaxkern_decode_attention":
        return decode_buffers.workspace(buffers, call.attributes.get("batch_invariant") == "true")
    targets = (target for x in primitive.operations for target in x.custom_calls)
    size_of = next(x for x in targets if x.name == call.target).workspace
    return size_of(buffers) if size_of else 0


@functools.cache
def stored(name):
    return jax.export.deserialize(bytearray((FOLDER / f"{name}.bin").read_bytes()))


@functools.cache
def stored_calls(name):
    """Read from a program that calls the artifact, as a user's would."""
    return read_calls(lower(stored(name).call, EXPORTS[name].arguments()))


@pytest.mark.host
def test_every_artifact_has_a_case():
    assert {path.stem for path in FOLDER.iterdir()} == set(EXPORTS)


@pytest.mark.host
@every_case
def test_a_stored_program_loads_and_fits_the_handlers(name):
    calls = stored_calls(name)
    assert calls
    declared = {check.is_custom_call() for check in jk.export_checks()}
    assert {call.target for call in calls} <= declared, ADVICE
    if _extension.kernels is None:
        pytest.skip("only the compiled extension knows its handlers and their workspaces")
    for call in calls:
        assert call.target in _extension.kernels.handlers(), ADVICE
        given = call.buffers["workspace"].size if "workspace" in call.buffers else 0
        assert needed_workspace(call) <= given, f"{call.target}'s workspace grew: {ADVICE}"


def names_by_target():
    names = {}
    for call in (call for name in EXPORTS for call in stored_calls(name)):
        names.setdefault(call.target, set()).update(call.attributes, call.buffers)
    return names


def words_of(path):
    """Prefixes and suffixes, such as "new_" and "_grad", do not match."""
    text = path.read_text()
    # Handlers of two families may read the same buffers through one header.
    text += "".join((CC / x).read_text() for x in re.findall(r'#include "(\w+/buffers\.h)"', text))
    return set(re.findall(r'"([a-z]+(?:_[a-z0-9]+)*)"', text))


@pytest.mark.host
def test_every_custom_call_is_stored():
    assert set(names_by_target()) == {check.is_custom_call() for check in jk.export_checks()}


@pytest.mark.host
def test_every_stored_name_is_still_read():
    """A handler would take an optional buffer or attribute under its old name for absent."""
    for target, names in names_by_target().items():
        (words,) = (words for words in map(words_of, HANDLERS) if target in words)
        stems = {re.sub("^new_|_(grad|up|rows)$", "", x) for x in names - words}
        assert stems - words <= {"workspace"}, f"{target}: {ADVICE}"


@pytest.mark.host
def test_every_name_that_a_handler_reads_is_stored():
    names, seen, missing = names_by_target(), set(), {}
    for path in HANDLERS:
        words = words_of(path)
        if targets := words & set(names):
            seen |= targets
            stored_words = targets.union(NEVER_EXPORTED, *(names[x] for x in targets))
            missing[path.relative_to(CC)] = words - stored_words
    assert seen == set(names)
    missing = {file: words for file, words in missing.items() if words}
    assert missing == {}, "add a case that uses these to the registry"


@pytest.mark.gpu
@every_case
def test_a_stored_program_matches_the_reference(name):
    arguments = EXPORTS[name].arguments()
    actual = jax.jit(stored(name).call)(arguments)
    dtypes = [x.dtype for x in jax.tree.leaves((arguments, actual))]
    narrowest = jnp.bfloat16 if jnp.bfloat16 in dtypes else jnp.float32
    assert_same(actual, EXPORTS[name].program("xla")(arguments), narrowest)
