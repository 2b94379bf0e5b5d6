"""Every public operation has an entry in `support/registry/families`, with cases for each suite."""

import inspect

import pytest

import jaxkern as jk
from registry import CALLS, ENTRIES, EXPORTS, ROWS

pytestmark = pytest.mark.host

REGISTERED = [entry.operation for entry in ENTRIES]
NOT_OPERATIONS = (
    jk.block_mask,
    jk.default_implementation,
    jk.export_checks,
    jk.save_attention,
    jk.zigzag_order,
)


def public_operations():
    for module in (jk, *(x for x in map(vars(jk).get, jk.__all__) if inspect.ismodule(x))):
        functions = filter(inspect.isfunction, map(vars(module).get, module.__all__))
        yield from (x for x in functions if x not in NOT_OPERATIONS)


def test_every_public_operation_has_one_entry():
    public = set(public_operations())
    assert sorted(x.__name__ for x in REGISTERED) == sorted(x.__name__ for x in public)
    assert set(REGISTERED) == public


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.operation.__name__)
def test_an_entry_has_cases_for_every_suite_or_names_those_that_do(entry):
    assert set(entry.built_from) <= set(REGISTERED) - {entry.operation}
    missing = [suite for suite in ("contract", "exports", "sanitizer") if not getattr(entry, suite)]
    assert entry.built_from or missing == []


def test_no_case_hides_another_of_the_same_name():
    assert len({row.name for row in ROWS}) == len(ROWS)
    assert len(EXPORTS) == sum(len(entry.exports) for entry in ENTRIES)
    assert len(CALLS) == sum(len(entry.sanitizer) for entry in ENTRIES)
