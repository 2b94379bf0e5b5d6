"""Both sides of every width at which the kernels change how they hold a row."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import row_trial as trial
from rounding import Exact, assert_same
from row_trial import FLOATS, NORMS, WEIGHTS

FUNCTIONS = (*NORMS, "softmax", "log_softmax", "attention_softmax", "cross_entropy")
# A norm's backward pass loops once there are more elements, or rows, than resident threads hold.
MANY_ELEMENTS, MOST_ROWS = 12 * 2**20, 600_000
# The other plans stop changing once there are more rows than multiprocessors.
ENOUGH_ROWS = 200
# From here on a row may be spread over a cluster.
WIDE = 2**12


def make(function, width, dtype, variant):
    """A case whose first axis has size 1 and can be repeated. Variants change the options."""
    rows = min(max(4096 // width, 3), 67) | 1 if width < 2**16 else 2
    shape = (1, rows, width)
    if function in NORMS:
        stream = trial.wide(dtype) if variant % 2 else dtype
        return trial.norm(function, shape, dtype, residual=stream)
    if function == "cross_entropy":
        options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 8.0} if variant % 2 else {}
        return trial.cross_entropy(
            shape, FLOATS[variant % 3] if dtype == np.float64 else dtype, **options
        )
    if function == "attention_softmax":
        options = [
            {"is_causal": True, "query_offset": width // 2},
            {"bias": (rows, width), "mask": (width,), "alibi": True},
            {"local_window_size": (width // 3, width // 4), "query_offset": width // 2},
        ][variant % 3]
        frozen = ("bias", "alibi_slopes")
        return trial.attention_softmax((1, *shape), dtype, frozen=frozen, scale=0.7, **options)
    return trial.softmax(function, shape, dtype, mask=(rows, width) if variant % 3 == 2 else None)


def around(function, powers):
    """Each power of two in bfloat16, and its neighbours in dtypes that take turns."""
    cases = []
    for power in powers:
        turn = power + FUNCTIONS.index(function)
        cases.append(make(function, 2**power, jnp.bfloat16, 0))
        widths = [2**power - 1, 2**power + 1] + [3 * 2**power // 4] * (2 < power < 18)
        for i, width in enumerate(widths, start=turn):
            if width:
                cases.append(make(function, width, FLOATS[i % 4], i // 4 + power))
    return cases


def repeated(case):
    main = next(iter(case.arrays.values()))
    rows = MOST_ROWS if case.function in NORMS else ENOUGH_ROWS
    count = min(MANY_ELEMENTS // main.size, rows // main.shape[-2]) + 1
    shared = (*WEIGHTS, "where", "mask", "alibi_slopes")
    arrays = {x: y if x in shared else y.repeat(count, 0) for x, y in case.arrays.items()}
    return dataclasses.replace(case, arrays=arrays)


def assert_repeats(case, actual, reference, exact):
    """Checks the last copy of the rows against the oracle, and the other copies against it."""
    count, actual, reference, exact = len(actual["out"]), *map(dict, (actual, reference, exact))
    for name, result in actual.items():
        if name.removesuffix("_grad") in WEIGHTS:
            value, terms, condition = exact[name]
            exact[name] = Exact(value * count, terms * count, condition + count**0.5)
            reference[name] = reference[name] * result.dtype.type(count)
            continue
        actual[name] = last = result[-1:]
        bits = f"u{result.itemsize}"
        differs = result.view(bits) != last.view(bits)
        if differs.any():
            # A row's alignment may change the order of its sums.
            largest = abs(last[np.isfinite(last)]).max(keepdims=True, initial=0)
            copies = (np.append(x[differs], largest) for x in np.broadcast_arrays(result, last))
            assert_same(*copies, result.dtype)
    trial.assert_results(case, actual, reference, exact)


def check_few_and_many(cases, grown, implementation, monkeypatch):
    """Runs each case with few rows, and those at the indices `grown` with many too."""
    references, oracles = trial.run_on_cpu(cases), [case.exact() for case in cases]
    many = [repeated(cases[i]) for i in grown]
    is_wide = max(x.shape[-1] for x in cases[-1].arrays.values()) > WIDE
    for portable in ("0", "1") if is_wide else ("0",):
        if portable == "1":
            monkeypatch.setenv("JAXKERN_PORTABLE", portable)
        results = trial.run(cases + many, implementation)
        for i, case in enumerate(cases):
            trial.assert_results(case, results[i], references[i], oracles[i])
        for i, actual in zip(grown, results[len(cases) :], strict=True):
            assert_repeats(cases[i], actual, references[i], oracles[i])


# Functions that share a kernel take turns, and more so at the widest rows, which are costly.
TURNS = [
    ("layer_norm", "add_rms_norm", "softmax", "attention_softmax", "cross_entropy"),
    ("rms_norm", "add_layer_norm", "log_softmax", "attention_softmax", "cross_entropy"),
]
SWEEP = [
    *itertools.product(("rms_norm", "log_softmax"), [(20,)]),
    *itertools.product(("layer_norm", "attention_softmax", "cross_entropy"), [(19,)]),
    *itertools.product(("add_layer_norm", "softmax"), [(18,)]),
    *itertools.product(TURNS[0], [(16, 17), (12, 13), (6, 7, 8)]),
    *itertools.product(TURNS[1], [(14, 15), (9, 10, 11), range(6)]),
]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "powers"), SWEEP, ids=[f"{x}-to_{2 ** powers[-1]}" for x, powers in SWEEP]
)
def test_around_powers_of_two(implementation, monkeypatch, function, powers):
    cases = around(function, powers)
    # A step of three meets each kind of width in turn, and two norms meet different cases.
    first, step = FUNCTIONS.index(function) % 3, 3 if function in NORMS or powers[0] > 11 else 1
    check_few_and_many(cases, range(first % step, len(cases), step), implementation, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function", ["add_layer_norm", "softmax", "attention_softmax", "cross_entropy"]
)
def test_millions_in_a_row(implementation, function):
    trial.check([make(function, 3_000_017, jnp.bfloat16, 1)], implementation)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_dtype(implementation, function):
    # DeepSpeed's widths, and two odd ones.
    widths = (33, 384, 512, 1232, 4096, 4099, 14432)
    cases = [make(function, x, dtype, i) for i, x in enumerate(widths) for dtype in FLOATS]
    # Functions that share a kernel take turns, and the reference is the same at every width.
    step = 3 if implementation else 5
    trial.check(cases[FUNCTIONS.index(function) % step :: step], implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "inner"),
    [*(("softmax", x) for x in (2, 8, 100)), *(("log_softmax", x) for x in (3, 100, 1024))],
)
def test_strided(implementation, function, inner):
    shapes = [(3, 1), (5, 2), (3, 21), (2, 64), (2, 257), (1, 1025), (1, 2**20 // inner + 1)]
    shapes.append((2**19 // inner + 1, 3))
    cases = []
    for i, (outer, width) in enumerate(shapes):
        masks = (None, (outer, width, inner), None, (width, 1), None, (outer, 1, inner))
        dtype, mask = FLOATS[(i + inner) % 4], masks[(i + inner // 4) % 6]
        cases.append(trial.softmax(function, (outer, width, inner), dtype, mask, axis=1))
    cases.append(trial.softmax(function, (2, 4099, inner // 8 + 2), jnp.bfloat16, axis=1))
    trial.check(cases, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.__name__)
def test_softmax_of_zeros(implementation, dtype):
    widths = [2**power + side for power in range(1, 21) for side in (-1, 0, 1)]
    zeros = [np.zeros((2, width), dtype) for width in widths]
    cases = [trial.Case("softmax", {"x": x, "out_grad": x}, {}) for x in zeros]
    limits = jnp.finfo(dtype)
    for width, results in zip(widths, trial.run(cases, implementation), strict=True):
        error = abs(results["out"].astype(float) - 1 / width).max()
        assert error <= 2 * float(limits.eps) / width + float(limits.smallest_subnormal), width
