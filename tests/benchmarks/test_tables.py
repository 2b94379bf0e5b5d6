"""The figures and tables that are derived from results."""

import pytest

from harness import results, tables
from harness.results import COPY, FORWARD, OURS, PASSES, TRAINING


def timed_row(label, ours, peer, family="f"):
    outcomes = {pass_name: {OURS: ours, "XLA": peer} for pass_name in PASSES}
    shape = {"family": family, "group": "g", "label": label}
    return shape | {"work": dict.fromkeys(PASSES, 6e9), "unit": "TB/s", "outcomes": outcomes}


def test_each_shape_is_compared_with_its_own_fastest_rival():
    measured = [timed_row(label, {"ms": 2}, {"ms": 16}) for label in "abc"]
    others = [{"cuDNN": {"ms": 1}}, {"cuDNN": {"failure": "refused"}}, {"XLA": {}}]
    for row, other in zip(measured, others, strict=True):
        row["outcomes"] = {FORWARD: row["outcomes"][FORWARD] | other}
    assert tables.fastest(measured).splitlines()[2:] == [
        "| g, a | 3.00 | cuDNN | 6.00 | 0.50x |",
        "| g, b | 3.00 | XLA | 0.38 | 8.00x |",
        "| g, c | 3.00 | - | - | - |",
        "| Geometric mean of 2 |  |  |  | 2.00x |",
    ]


def test_times_give_a_line_to_each_peer_and_bandwidth_a_share_of_the_copy():
    both, alone, copy = (
        timed_row(label, {"ms": 4}, {"ms": 12}) | {"unit": "ms"} for label in "abc"
    )
    both["outcomes"] = {p: both["outcomes"][p] | {"cuDNN": {"failure": "refused"}} for p in PASSES}
    alone |= {"work": None, "outcomes": {p: {OURS: {"ms": 0.125}} for p in PASSES}}
    copy |= {"group": COPY, "outcomes": {p: {COPY: {"ms": 2}} for p in PASSES}}
    assert tables.times([copy, both, alone]).splitlines()[2:] == [
        "| g, a | 4.000 / 4.000 | cuDNN | refused / refused | - / - | - |",
        "| g, a | 4.000 / 4.000 | XLA | 12.00 / 12.00 | 3.00x / 3.00x | - |",
        "| g, b | 0.125 / 0.125 | - | - | - | - |",
    ]
    shares = tables.bandwidth([copy, both, alone]).splitlines()[2:]
    assert shares == ["| g, a | 50% / 50% | - / - | 17% / 17% |"]


def test_speedup_covers_the_shapes_that_both_ran():
    measured = [
        timed_row("a", {"ms": 1}, {"ms": 8}),
        timed_row("b", {"ms": 2}, {"ms": 1}),
        timed_row("c", {"ms": 1}, {"failure": "refused"}),
    ]
    assert results.rate(measured[1], FORWARD, OURS) == 3
    assert results.speedup(measured, [FORWARD], "XLA") == (2, pytest.approx(2), 0.5, "g, b")


def test_a_wrong_peer_counts_against_us_and_our_wrong_time_does_not_count():
    wrong = {"ms": 1, "failure": "wrong"}
    measured = [timed_row("a", {"ms": 2}, wrong), timed_row("b", wrong, {"ms": 9})]
    assert "| XLA† | forward | 1 of 2 | 0.50x | 0.50x (g, a) |" in tables.summary(measured)
    assert "| g, a | 3.00 / 3.00 | 6.00† / 6.00† |" in tables.speed(measured)
    assert tables.speed(measured).splitlines()[-1].startswith("† Timed although")


def test_a_family_is_summarized_over_its_shapes_and_both_passes():
    measured = [timed_row("a", {"ms": 1}, {"ms": 16}), timed_row("b", {"ms": 1}, {"ms": 3}, "h")]
    measured[0]["outcomes"][TRAINING] = {OURS: {"ms": 2}, "XLA": {"ms": 2}}
    table = tables.families(measured)
    assert "| XLA | f | 2 of 2 | 4.00x | 1.00x (g, a, forward and backward) |" in table
    assert "| XLA | h | 2 of 2 | 3.00x |" in table
