"""Programs that were exported earlier still fit the custom calls, and still run."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from export_cases import CASES, FOLDER
from jaxkern import _extension
from lowering import custom_calls, lower, parse
from rounding import assert_same

every_case = pytest.mark.parametrize("name", CASES)
ADVICE = "this breaks exported programs; see docs/architecture.md#exported-programs"
HANDLERS = sorted((Path(__file__).parents[1] / "cc" / "ffi").glob("*.cc"))


class CustomCall(NamedTuple):
    target: str
    attributes: dict
    operands: list
    results: list
    aliases: list


def read_calls(text):
    """A program's custom calls, and apart from them the bytes of each one's workspace."""
    calls, workspaces = [], []
    for line in re.sub(r" loc\(.*", "", text).splitlines():
        for target in custom_calls(line):
            attributes, operands, results = parse(line, target)
            if "workspace" in results:
                workspaces.append(int(results["workspace"].removesuffix("xui8")))
                results["workspace"] = "ui8"
            aliases = re.findall(r"output_operand_alias<(.*?)>", line)
            calls.append(
                CustomCall(target, attributes, [*operands.items()], [*results.items()], aliases)
            )
    return calls, workspaces


@functools.cache
def stored(name):
    return jax.export.deserialize(bytearray((FOLDER / f"{name}.bin").read_bytes()))


@functools.cache
def stored_calls(name):
    """Read from a program that calls the artifact, as a user's would."""
    return read_calls(lower(stored(name).call, CASES[name].arguments()))


@pytest.mark.host
def test_every_artifact_has_a_case():
    assert {path.stem for path in FOLDER.iterdir()} == set(CASES)


@pytest.mark.host
@every_case
def test_the_custom_calls_are_as_stored(name, extension):
    calls, workspaces = read_calls(CASES[name].export().mlir_module())
    old_calls, old_workspaces = stored_calls(name)
    assert calls == old_calls, ADVICE
    # Without the extension, its stand-in makes the sizes up.
    if _extension.load_failure is None:
        for needed, given in zip(workspaces, old_workspaces, strict=True):
            assert needed <= given, f"the workspace grew: {ADVICE}"


def names_by_target():
    names = {}
    for call in (call for name in CASES for call in stored_calls(name)[0]):
        own = names.setdefault(call.target, set())
        own.update(call.attributes, dict(call.operands), dict(call.results))
    return names


@pytest.mark.host
def test_every_custom_call_is_stored():
    assert set(names_by_target()) == {check.is_custom_call() for check in jk.export_checks()}


@pytest.mark.host
def test_every_name_that_a_handler_reads_is_stored():
    names, seen, missing = names_by_target(), set(), {}
    for path in HANDLERS:
        # Prefixes and suffixes, such as "new_" and "_grad", do not match.
        words = set(re.findall(r'"([a-z]+(?:_[a-z]+)*)"', path.read_text()))
        if targets := words & set(names):
            seen |= targets
            missing[path.name] = words - targets.union(*(names[x] for x in targets))
    assert seen == set(names)
    missing = {file: words for file, words in missing.items() if words}
    assert missing == {}, "add a case that uses these to export_cases.py"


@pytest.mark.gpu
@every_case
def test_a_stored_program_matches_the_reference(name):
    arguments = CASES[name].arguments()
    actual = jax.jit(stored(name).call)(arguments)
    dtypes = [x.dtype for x in jax.tree.leaves((arguments, actual))]
    narrowest = jnp.bfloat16 if jnp.bfloat16 in dtypes else jnp.float32
    assert_same(actual, CASES[name].program("xla")(arguments), narrowest)
