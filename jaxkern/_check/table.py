"""Prints a Markdown table a row at a time, so that a crash or a hang shows its case."""

from collections.abc import Callable, Sequence

from jax.stages import Compiled

from jaxkern._check.cases import Case, Draw, Function
from jaxkern._check.measure import TOLERANCE, Trial, errors
from jaxkern._check.timing import NoProfileError
from jaxkern._mechanism.declaration import Implementation

_HEADINGS = ("Gradients", "Verdict", "Error", "jaxkern, ms", "XLA, ms", "cuDNN, ms")
_WIDTH = max(map(len, _HEADINGS))
_LEGEND = (
    f"Inputs are bfloat16. Error is relative to the reference, and may be {TOLERANCE:.0%}. Times "
    "are the GPU's, with any gradients.\n"
    "XLA runs plain JAX, with bfloat16 in place of fp8 and 4 bits."
)


def check(cases: Sequence[Case], implementation: Implementation = "cuda") -> bool:
    """Whether every case ran and agreed with its reference. Speed fails none."""
    width = max(len(case.name) for case in cases)
    print(f"| {'Call':<{width}} |{_cells(_HEADINGS)}")
    print(f"|{'-' * (width + 2)}|" + f"{'-' * (_WIDTH + 1)}:|" * len(_HEADINGS))
    notes: list[str] = []
    failed = 0
    for case in cases:
        print(f"| {case.name:<{width}} |", end="", flush=True)
        verdict, *figures = _row(case, implementation, notes)
        print(_cells(["yes" if case.gradients else "no", verdict, *figures]), flush=True)
        failed += verdict != "ok"
    summary = f"{failed} of {len(cases)} calls failed." if failed else "Every call passed."
    print("", *notes, *[""] * bool(notes), _LEGEND, "", summary, sep="\n")
    return not failed


def _row(case: Case, implementation: Implementation, notes: list[str]) -> list[str]:
    """What raises is noted and passed over: the report is wanted most where things break."""

    def note(who: str, cause: Exception) -> None:
        first_line = str(cause).strip().partition("\n")[0]
        notes.append(f"- {case.name}, {who}: {type(cause).__name__}: {first_line}")

    def timed(name: str, program: Callable[[], Compiled], forgiven: type[Exception]) -> str:
        try:
            return f"{trial.milliseconds(program()):.3f}"
        except forgiven as cause:
            note(name, cause)
            return "see below"

    who = "the reference"
    try:
        trial = Trial(case, Draw())
        expected = trial.reference()
        who = "jaxkern"
        ours = trial.compiled(case.ours, implementation)
        distances = errors(trial.results(ours), expected)
        own_time = timed(who, lambda: ours, NoProfileError)
    except Exception as cause:
        note(who, cause)
        return ["FAILED", "", "", "", ""]

    def peer(name: str, function: Function | None) -> str:
        return timed(name, lambda: trial.compiled(function, None), Exception) if function else ""

    is_right = distances.max() <= TOLERANCE
    if not is_right and case.gradients:
        each = ", ".join(f"{x:.2%}" for x in distances)
        notes.append(f"- {case.name}, errors of the result and each gradient: {each}")
    times = own_time, peer("XLA", case.xla), peer("cuDNN", case.cudnn)
    return ["ok" if is_right else "WRONG", f"{distances.max():.2%}", *times]


def _cells(texts: Sequence[str]) -> str:
    return "".join(f" {text:>{_WIDTH}} |" for text in texts)
