"""Decorators that run a test on the registry's contract rows."""

import pytest

from registry import ROWS


def _rows(on_gpu, rows=ROWS):
    marks = {True: (), False: pytest.mark.host}
    marked = [pytest.param(x, id=x.name, marks=marks[on_gpu(x)]) for x in rows]
    return pytest.mark.parametrize("row", marked)


def _is_one_of_few(row):
    """These two have an adapter and aliases between them."""
    return row.name in ("attention", "append_kv")


every_row = _rows(lambda row: bool(row.custom_calls) and not row.is_fp8)
# For rules that ask nothing new of a kernel.
every_row_few_on_gpu = _rows(_is_one_of_few)
rows_with_float64 = _rows(_is_one_of_few, [x for x in ROWS if not x.is_fp8])
rows_with_kernels = pytest.mark.parametrize(
    "row", [x for x in ROWS if x.custom_calls], ids=lambda row: row.name
)
