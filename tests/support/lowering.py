"""Lowers programs for CUDA, with no GPU, and reads their custom calls."""

import re

import jax

NEVER_EXPORTED = {"jaxkern_chain", "jaxkern_small_matmul"}


def lower(function, *arguments):
    traced = jax.jit(lambda *xs: function(*xs)).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def custom_calls(text):
    return re.findall(r"stablehlo\.custom_call @(jaxkern_\w+)", text)


def steps_of(text):
    """The targets within chains. The text has their attributes in alphabetical order."""
    steps = []
    for line in text.splitlines():
        found = re.findall(r'step(\d+) = \{[^}]*target = "(\w+)"', line)
        steps += [target for _, target in sorted(found, key=lambda x: int(x[0]))]
    return steps


def parse(text, name):
    """The first such call's attributes as text, and its operands' and results' types by name."""
    line = next(x for x in text.splitlines() if f"custom_call @{name}" in x)
    config = re.search(r"backend_config = \{(.*?)\}", line)[1]
    attributes = dict(re.findall(r'(\w+) = ("[^"]*"|[^,]+)', config))
    signature = line.rsplit(" : ", 1)[1].split(" -> ")
    operands, results = (
        dict(zip(attributes.pop(x)[1:-1].split(","), re.findall(r"<(\w+)>", types), strict=True))
        for x, types in zip(("operands", "results"), signature, strict=True)
    )
    return attributes, operands, results
