"""How much each kind of kernel slows down beside a collective, for which a spinner stands in."""

import argparse
import dataclasses
import re
import statistics
import time
from collections.abc import Sequence

import jax

from harness import timing, trial
from harness.case import Case, K, with_gradients
from harness.results import FORWARD, OURS
from spinner import Spinner
from suites import attention, attention_options, gemm, kv_cache, rowwise

_CALLS = 20


def cases() -> list[Case]:
    return [
        attention.case("attention", "16k", (1, 16 * K, 16, 128), causal=False),
        attention.case("attention", "16k", (1, 16 * K, 16, 128), causal=True),
        attention.case("attention", "8 waves", (3, 44 * 128, 8, 128), causal=False),
        attention_options.learned_bias("attention with a bias", (8, 2 * K, 16, 64), shared=True),
        dataclasses.replace(gemm.ragged_dot("", 44 * K, 2048, 768, 1), label="8 waves"),
        dataclasses.replace(kv_cache.decode("batch 64, 4k", [4 * K] * 64, 4 * K), group="decoding"),
        rowwise.layer_norm((64 * K, 4 * K)),
        rowwise.cross_entropy((4 * K, 128 * K)),
    ]


def _milliseconds(program: jax.stages.Compiled, arguments: Sequence[jax.Array]) -> float:
    """By the host's clock, since a profiler would wait for the spinner."""
    start = time.perf_counter()
    for _ in range(_CALLS):
        results = program(*arguments)
    jax.block_until_ready(results)
    return (time.perf_counter() - start) * 1000 / _CALLS


def measure(case: Case, pass_name: str, spinner: Spinner) -> tuple[float, float]:
    """The median times alone and beside the spinner."""
    function, arguments = case.contenders[OURS], trial.draw_arguments(case)
    if pass_name == FORWARD:
        arguments = arguments[: len(case.inputs)]
    else:
        function = with_gradients(function, case)
    program = trial.compile_program(function, arguments)
    _milliseconds(program, arguments)
    alone, beside = [], []
    for _ in range(timing.REPEATS):
        alone.append(_milliseconds(program, arguments))
        with spinner.spinning(seconds=10) as still_spins:
            beside.append(_milliseconds(program, arguments))
            if not still_spins():
                raise RuntimeError(f"{case.group}, {case.label} waited for the spinner")
    return statistics.median(alone), statistics.median(beside)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression that selects shapes")
    pattern = parser.parse_args().match
    print(f"| {jax.devices()[0].device_kind} | Pass | Alone, ms | Beside, ms | Slower by |")
    print("| --- | --- | --- | --- | --- |")
    spinner = Spinner()
    for case in cases():
        title = f"{case.group}, {case.label}"
        for pass_name in case.passes if re.search(pattern, title) else ():
            alone, beside = measure(case, pass_name, spinner)
            print(
                f"| {title} | {pass_name} | {alone:.3f} | {beside:.3f} | {beside / alone - 1:.0%} |"
            )


if __name__ == "__main__":
    main()
