"""Decorators that run a test on the registry's contract rows."""

import pytest

from registry import ROWS


def _rows(on_gpu):
    marks = {True: (), False: pytest.mark.host}
    rows = [pytest.param(x, id=x.name, marks=marks[on_gpu(x)]) for x in ROWS]
    return pytest.mark.parametrize("row", rows)


every_row = _rows(lambda row: bool(row.custom_calls))
# For rules that ask nothing new of a kernel. These two have an adapter and aliases between them.
every_row_few_on_gpu = _rows(lambda row: row.name in ("attention", "append_kv"))
rows_with_kernels = pytest.mark.parametrize(
    "row", [x for x in ROWS if x.custom_calls], ids=lambda row: row.name
)
