"""Counts a custom call in a lowered program, where equal calls may share one function."""

import re

from lowering import custom_calls


def call_sites(text, target):
    """How many calls there would be with every function inlined."""
    main, *others = text.split("func.func private @")
    functions = dict(x.split("(", 1) for x in others)

    def count(body):
        called = re.findall(r"\bcall @([^(]+)\(", body)
        return custom_calls(body).count(target) + sum(count(functions[x]) for x in called)

    return count(main)
